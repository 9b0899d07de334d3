// A CUDA driver that runs nothing. It hands each launch to `on_launch`, which the test sets.
#include <stdint.h>
#include <string.h>

#include "cuda.h"

typedef struct {
  uint64_t function, stream, grid[3], block[3], shared, attributes[8][2];
} Launch;

void (*on_launch)(const Launch *, void **);

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **parameters, void **extra) {
  Launch launch = {(uint64_t)function, (uint64_t)config->hStream,
                   {config->gridDimX, config->gridDimY, config->gridDimZ},
                   {config->blockDimX, config->blockDimY, config->blockDimZ}, config->sharedMemBytes};
  for (unsigned n = 0; n < config->numAttrs; n++) {
    launch.attributes[n][0] = config->attrs[n].id;
    memcpy(&launch.attributes[n][1], &config->attrs[n].value, sizeof(int));
  }
  on_launch(&launch, parameters);
  return 0;
}

// A descriptor holds what it was made from, so that two can be compared.
CUresult cuTensorMapEncodeTiled(CUtensorMap *map, CUtensorMapDataType type, cuuint32_t rank, void *address,
                                const cuuint64_t *shape, const cuuint64_t *strides, const cuuint32_t *box,
                                const cuuint32_t *steps, CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  uint64_t fields[16] = {(uint64_t)address, 0, type, shape[0], shape[1], strides[0], box[0], box[1], swizzle};
  memcpy(map, fields, sizeof fields);
  return 0;
}

static uintptr_t functions;

#define CALL(name, ...) CUresult name(__VA_ARGS__)
#define GIVES(value) { *out = value; return 0; }
#define SUCCEEDS { return 0; }

CALL(cuModuleGetFunction, CUfunction *out, CUmodule module, const char *name) GIVES((CUfunction)++functions)
CALL(cuModuleLoadData, CUmodule *out, const void *image) GIVES((CUmodule)1)
CALL(cuCtxGetCurrent, CUcontext *out) GIVES((CUcontext)1)
CALL(cuCtxGetDevice, CUdevice *out) GIVES(0)
CALL(cuCtxGetLimit, size_t *out, CUlimit limit) GIVES(0)
CALL(cuDeviceGet, CUdevice *out, int ordinal) GIVES(0)
CALL(cuDeviceGetAttribute, int *out, CUdevice_attribute attribute, CUdevice device) GIVES(227 * 1024)
CALL(cuDevicePrimaryCtxRetain, CUcontext *out, CUdevice device) GIVES((CUcontext)1)
CALL(cuDriverGetVersion, int *out) GIVES(13020)
CALL(cuFuncGetAttribute, int *out, CUfunction_attribute attribute, CUfunction function) GIVES(1024)
CALL(cuGetErrorString, CUresult error, const char **out) GIVES("")
CALL(cuCtxSetCurrent, CUcontext context) SUCCEEDS
CALL(cuCtxSetLimit, CUlimit limit, size_t value) SUCCEEDS
CALL(cuFuncSetAttribute, CUfunction function, CUfunction_attribute attribute, int value) SUCCEEDS
CALL(cuFuncSetCacheConfig, CUfunction function, CUfunc_cache config) SUCCEEDS
CALL(cuModuleUnload, CUmodule module) SUCCEEDS
CALL(cuStreamIsCapturing, CUstream stream, CUstreamCaptureStatus *out) GIVES(CU_STREAM_CAPTURE_STATUS_NONE)

CUresult cuPointerGetAttribute(void *out, CUpointer_attribute attribute, CUdeviceptr pointer) {
  *(CUdeviceptr *)out = pointer;
  return 0;
}
