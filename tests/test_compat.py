"""Each private call into a library still does its job, and no other module makes one."""

import ast
import copy
import inspect
import sys
import textwrap
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers
from accelerate import disk_offload
from safetensors.torch import load_file, save_file
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from blrinfer import compat
from tests import tiny

needs_cuda_build = pytest.mark.skipif(torch.version.cuda is None, reason="torch was built without CUDA")


@needs_cuda_build
def test_current_cuda_device_is_torchs_c_function():
    assert inspect.isbuiltin(compat.current_cuda_device)


@needs_cuda_build
def test_current_raw_stream_is_torchs_c_function():
    assert inspect.isbuiltin(compat.current_raw_stream)


@pytest.mark.gpu
def test_current_cuda_device_follows_torch():
    with torch.cuda.device(last := torch.cuda.device_count() - 1):
        assert compat.current_cuda_device() == last


@pytest.mark.gpu
def test_current_raw_stream_follows_torch():
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        assert compat.current_raw_stream(stream.device.index) == stream.cuda_stream != 0


@needs_cuda_build
def test_allocate_raw_is_torchs_c_function():
    assert inspect.isbuiltin(compat.allocate_raw) and inspect.isbuiltin(compat.free_raw)


@pytest.mark.gpu
def test_free_raw_returns_the_bytes_to_torchs_allocator():
    torch.empty(1, device="cuda")
    before = torch.cuda.memory_allocated()
    address = compat.allocate_raw(1024, torch.cuda.current_stream().cuda_stream)
    assert torch.cuda.memory_allocated() == before + 1024
    compat.free_raw(address)
    assert torch.cuda.memory_allocated() == before


def test_guard_of_sees_all_but_values_and_addresses():
    alike = compat.guard_of([first := torch.ones(3), second := torch.ones(2, 2)])
    assert alike(first, second + 1)
    for other in (second[:1], second.T, second.flatten(), second.int(), second.to("meta"), nn.Parameter(second)):
        assert not alike(first, other)
    with FlopCounterMode(display=False):
        assert not alike(first, second)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_allocator_of_gives_new_tensors_of_one_form(device):
    new = compat.allocator_of(like := torch.ones(2, 3, dtype=torch.bfloat16, device=device))
    assert compat.guard_of([like, like])(first := new(), second := new()) and first.data_ptr() != second.data_ptr()
    with torch.inference_mode():
        assert new().is_inference()
    assert compat.allocator_of(like.to("meta")) is None
    with FlopCounterMode(display=False):
        assert compat.allocator_of(like) is None


def test_variable_reader_follows_the_environment(monkeypatch):
    read = compat.variable_reader("BLRINFER_UNUSED")
    seen = [read()]
    for value in "aba":
        monkeypatch.setenv("BLRINFER_UNUSED", value)
        seen.append(read())
    assert seen[1] == seen[3] and len(set(seen)) == 3


def test_launch_compiled_passes_what_triton_passes():
    """Triton's own call of a compiled kernel is evaluated on a stub, without a profiler's metadata and hooks."""
    source = textwrap.dedent(inspect.getsource(pytest.importorskip("triton").JITFunction.run))
    calls = (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Call))
    (launch,) = (call for call in calls if ast.unparse(call.func) == "kernel.run")
    seen = []
    kernel = SimpleNamespace(run=lambda *args: seen.append(args), function="function", packed_metadata="metadata")
    knobs = SimpleNamespace(runtime=SimpleNamespace(launch_enter_hook=None, launch_exit_hook=None))
    scope = {"kernel": kernel, "grid_0": 3, "grid_1": 2, "grid_2": 1, "stream": 77, "knobs": knobs}
    eval(ast.unparse(launch), scope | {"launch_metadata": None, "bound_args": {"x": "pointer", "N": 16}})
    compat.launch_compiled(kernel, (3, 2), 77, "pointer", 16)
    assert seen[0] == seen[1]


@pytest.mark.gpu
def test_launch_compiled_runs_the_whole_grid(tmp_path, monkeypatch):
    source = """
        import triton
        import triton.language as tl

        @triton.jit
        def fill(out, value, COLUMNS: tl.constexpr):
            index = tl.program_id(0) * COLUMNS + tl.program_id(1)
            tl.store(out + index, value + index)
    """
    (tmp_path / "compat_kernel.py").write_text(textwrap.dedent(source))
    monkeypatch.syspath_prepend(tmp_path)
    out = torch.zeros(6, dtype=torch.int32, device="cuda")
    kernel = import_module("compat_kernel").fill[(1, 1)](out, 3, COLUMNS=2)
    compat.launch_compiled(kernel, (3, 2), compat.current_raw_stream(out.device.index), out, 10, 2)
    assert out.tolist() == list(range(10, 16))


def test_argument_types_marks_the_pointers_of_a_compiled_kernel():
    triton = pytest.importorskip("triton")
    from blrinfer.kernels.trellis.parts import add_parts

    constants = {"bias": None, "GRANULE": 1, "BLOCK": 128, "OVERLAP": False}
    types = {"results": "*fp16", "target": "*fp16"} | dict.fromkeys(constants, "constexpr")
    source = triton.compiler.ASTSource(add_parts, {n: types.get(n, "i32") for n in add_parts.arg_names}, constants)
    kernel = triton.compile(source, target=triton.backends.compiler.GPUTarget("cuda", 90, 32))
    assert compat.argument_types(kernel) == [(name in ("results", "target"), None) for name in add_parts.arg_names]


class Anything:
    def __getattr__(self, name):
        return lambda *args: args


@pytest.fixture
def no_driver(monkeypatch):
    """Each of the driver's utilities returns its arguments."""
    driver = SimpleNamespace(active=SimpleNamespace(utils=Anything()))
    monkeypatch.setattr(pytest.importorskip("triton").runtime, "driver", driver)


def test_tensor_map_gives_the_map_and_then_the_shape_and_strides(no_driver):
    from blrinfer.kernels.hopper.primitives import descriptor

    metadata = {"swizzle": 3, "elem_size": 2, "elem_type": 6, "block_size": [64, 64], "fp4_padded": False}
    filled, *rest = compat.tensor_map(descriptor(base := torch.ones(5, 128).half(), 5, 128, 64), metadata)
    assert filled[0] == base.data_ptr() and rest == [5, 128, 128, 1]


def test_driver_call_is_the_one_that_tritons_launcher_makes(no_driver):
    from triton.backends.nvidia.driver import CudaLauncher

    class Launcher(CudaLauncher):
        def __init__(self):
            self.launch = print

        def __getattr__(self, name):
            if name.startswith("__"):
                raise AttributeError(name)
            return 0

    kernel, seen = SimpleNamespace(run=Launcher(), function="function", packed_metadata="metadata"), []
    function, leading, nested = compat.driver_call(kernel, (3, 2), 77, ["pointer", 16])
    kernel.run.launch = lambda *args: seen.extend(args)
    compat.launch_compiled(kernel, (3, 2), 77, "pointer", 16)
    assert function is print and seen == [*leading, *[nested] * bool(nested)]


def test_build_with_triton_returns_the_module():
    pytest.importorskip("triton")
    source = """
        #include <Python.h>
        static struct PyModuleDef own = {PyModuleDef_HEAD_INIT, "own", "Built.", -1, NULL};
        PyMODINIT_FUNC PyInit_own(void) { return PyModule_Create(&own); }
    """
    assert compat.build_with_triton("own", source).__doc__ == "Built."


def test_shared_reinterpret_takes_a_dtype_a_shape_and_a_layout():
    pytest.importorskip("triton")
    assert list(inspect.signature(compat.shared_reinterpret()).parameters)[:4] == ["self", "dtype", "shape", "layout"]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc/cpuinfo")
def test_cpu_has_bfloat16_agrees_with_the_operating_system():
    assert compat.cpu_has_bfloat16() is ("avx512_bf16" in Path("/proc/cpuinfo").read_text())


@needs_cuda_build
def test_empty_pinned_cache_exists():
    assert callable(torch._C._host_emptyCache)


@pytest.mark.gpu
def test_empty_pinned_cache_frees_a_cached_block():
    torch.cuda.init()
    torch.empty(2**24, pin_memory=True)
    before = torch.cuda.host_memory_stats()["num_host_free"]
    compat.empty_pinned_cache()
    assert torch.cuda.host_memory_stats()["num_host_free"] > before


def test_set_expandable_segments_names_a_setting_that_torch_parses():
    compat.set_expandable_segments(False)
    with pytest.raises((RuntimeError, ValueError), match="True"):
        compat.set_expandable_segments("neither")


@pytest.mark.gpu
@pytest.mark.parametrize("on", [True, False])
def test_set_expandable_segments_applies_to_the_next_segment(on):
    torch.cuda.empty_cache()
    compat.set_expandable_segments(on)
    try:
        address = (tensor := torch.empty(2**30, dtype=torch.uint8, device="cuda")).data_ptr()
        segments = torch.cuda.memory_snapshot()
        assert [s["is_expandable"] for s in segments if 0 <= address - s["address"] < s["total_size"]] == [on]
        del tensor
    finally:
        compat.set_expandable_segments(False)
        torch.cuda.empty_cache()


def test_recompile_limit_bounds_the_compilations():
    graphs = []
    double = torch.compile(lambda x: 2 * x, backend=lambda graph, _: graphs.append(graph) or graph, dynamic=False)
    with compat.recompile_limit(2):
        for length in range(2, 6):
            double(torch.ones(length))
    assert len(graphs) == 2


def test_uncompiled_unwraps_only_a_compiled_module():
    module = nn.Linear(2, 2)
    assert compat.uncompiled(torch.compile(module, backend="eager")) is compat.uncompiled(module) is module


def test_without_parameters_leaves_the_original_whole():
    shell = compat.without_parameters(module := nn.Linear(2, 3))
    assert not shell.state_dict() and shell.out_features == 3 and len(module.state_dict()) == 2


def test_with_children_leaves_the_original_whole():
    shell = compat.with_children(module := nn.Sequential(nn.ReLU(), nn.Tanh()), {"0": nn.Identity()})
    assert [type(child) for child in (*shell, *module)] == [nn.Identity, nn.Tanh, nn.ReLU, nn.Tanh]


def test_own_parameters_follows_the_module():
    parameters = compat.own_parameters(module := nn.Linear(2, 3))
    module.weight = nn.Parameter(torch.ones(3, 2))
    assert parameters["weight"] is module.weight


def test_has_hooks_sees_those_of_the_module_and_of_all_modules():
    module, every = nn.Identity(), nn.modules.module
    assert not compat.has_hooks([nn.ReLU(), module], True)
    for register in (module.register_forward_pre_hook, every.register_module_forward_pre_hook):
        with register(print):
            assert compat.has_hooks([nn.ReLU(), module], False)
    for register in (module.register_forward_hook, every.register_module_forward_hook):
        with register(print):
            assert compat.has_hooks([nn.ReLU(), module], True) and not compat.has_hooks([nn.ReLU(), module], False)


def test_counted_version_counts_changes_in_place():
    before = compat.counted_version(tensor := torch.ones(2))
    assert compat.counted_version(tensor.neg_()) == before + 1


def test_version_of_counts_changes_in_place():
    before = compat.version_of(tensor := torch.ones(2))
    assert compat.version_of(tensor[0].neg_()) == compat.version_of(tensor) == before + 1
    with torch.inference_mode():
        assert compat.version_of(torch.ones(2)) is None


def test_move_aware_module_is_told_after_its_parent_moves():
    module, seen = compat.MoveAwareModule(), []
    module.weight, module.after_move = nn.Parameter(torch.ones(1)), lambda: seen.append(module.weight.dtype)
    nn.Sequential(module).half().to(torch.float64)
    assert seen == [torch.float16, torch.float64]


@torch.no_grad()
def test_disable_fused_encoder_makes_it_call_its_layers():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1).eval()
    x, padding = torch.randn(2, 3, 8), torch.tensor([[False, False, True], [False, False, False]])
    expected = encoder(x, src_key_padding_mask=padding)
    encoder.layers[0].linear1 = nn.Sequential(encoder.layers[0].linear1)  # like a compressed layer, it has no weight
    compat.disable_fused_encoder(encoder)
    torch.testing.assert_close(encoder(x, src_key_padding_mask=padding)[~padding], expected[~padding])


def test_offloaded_weights_reads_from_disk(tmp_path):
    model = nn.Sequential(nn.Linear(2, 3))
    expected = model[0].weight.detach().clone()
    weights = compat.offloaded_weights(disk_offload(model, tmp_path, torch.device("cpu")), copy.copy)
    assert model[0]._hf_hook.weights_map.dataset is weights
    assert model[0].weight.is_meta and "0.weight" in weights.index and torch.equal(weights["0.weight"], expected)


@pytest.mark.parametrize("name", ["eager", "sdpa"])
def test_attention_implementation_is_the_one_asked_for(name):
    model = transformers.AutoModelForCausalLM.from_config(tiny.CONFIGS["llama"](), attn_implementation=name)
    assert compat.attention_implementation(model.config) == name


def test_using_attention_switches_the_function_and_back():
    model, calls, sdpa = tiny.model(), [], transformers.AttentionInterface()["sdpa"]
    transformers.AttentionInterface.register("counted", lambda *a, **k: calls.append(1) or sdpa(*a, **k))
    with compat.using_attention(model.config, "counted"):
        tiny.logits(model)
    tiny.logits(model)
    assert len(calls) == model.config.num_hidden_layers


def test_read_weight_file_reads_both_formats(tmp_path):
    tensors = {"a": torch.arange(3.0).half(), "b": torch.arange(2)}
    save_file(tensors, tmp_path / "model.safetensors")
    torch.save(tensors, tmp_path / "pytorch_model.bin")
    for file in tmp_path.iterdir():
        torch.testing.assert_close(compat.read_weight_file(file), tensors)


def test_can_compile_fullgraph_is_declared_by_each_architecture():
    assert compat.can_compile_fullgraph(transformers.LlamaForCausalLM) is True
    assert compat.can_compile_fullgraph(transformers.PreTrainedModel) is False


def test_apply_gate_activates_the_first_half():
    experts, (gate, up) = tiny.model("mixtral").model.layers[0].mlp.experts, torch.randn(2, 3, 184)
    torch.testing.assert_close(compat.apply_gate(experts, torch.cat([gate, up], 1)), nn.functional.silu(gate) * up)


def test_has_plain_gate_tells_a_model_with_a_gate_of_its_own():
    experts = tiny.model("mixtral").model.layers[0].mlp.experts
    assert compat.has_plain_gate(experts)
    experts.__class__ = import_module("transformers.models.gpt_oss.modeling_gpt_oss").GptOssExperts
    assert not compat.has_plain_gate(experts)


def test_own_modules_are_the_children():
    module = nn.Sequential(nn.ReLU())
    assert compat.own_modules(module) == dict(module.named_children())


def test_after_expert_applies_a_norm_only_where_there_is_one():
    experts, output = tiny.model("mixtral").model.layers[0].mlp.experts, torch.randn(3, 64)
    assert compat.after_expert(experts, output, 2) is output
    experts.has_post_expert_norm, experts._apply_post_expert_norm = True, lambda rows, ids: rows * ids[:, None]
    assert compat.after_expert(experts, output, 2).equal(2 * output)
    source = inspect.getsource(import_module("transformers.integrations.moe"))
    assert ("has_post_expert_norm" in source) == ("_apply_post_expert_norm(proj_out, expert_ids)" in source)


def test_forget_loading_drops_what_from_pretrained_noted(tmp_path):
    tiny.model("mixtral").save_pretrained(tmp_path)
    before = set(vars(model := transformers.AutoModelForCausalLM.from_pretrained(tmp_path)))
    compat.forget_loading(model)
    assert before - set(vars(model)) == {"_weight_conversions"}
    assert compat.to_stored_layout(model, model.state_dict()).keys() == load_file(tmp_path / "model.safetensors").keys()


def test_to_stored_layout_matches_a_saved_file(tmp_path):
    (model := tiny.model("mixtral")).save_pretrained(tmp_path)
    stored = load_file(tmp_path / "model.safetensors")
    assert stored.keys() != model.state_dict().keys()
    torch.testing.assert_close(dict(compat.to_stored_layout(model, model.state_dict())), stored)


def test_save_remote_code_copies_only_a_registered_class(tmp_path, monkeypatch):
    (tmp_path / "compat_remote.py").write_text("import transformers\nclass Own(transformers.LlamaForCausalLM): pass\n")
    (out := tmp_path / "out").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    model = import_module("compat_remote").Own(tiny.CONFIGS["llama"]())
    compat.save_remote_code(model, out, model.config)
    assert not any(out.iterdir())
    model.register_for_auto_class("AutoModelForCausalLM")
    compat.save_remote_code(model, out, model.config)
    assert (out / "compat_remote.py").exists()
    assert model.config.auto_map == {"AutoModelForCausalLM": "compat_remote.Own"}


def defined_names(tree):
    """Yield the names of the functions, classes, variables and attributes of `self` that a syntax tree defines."""
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(getattr(node, "ctx", None), ast.Store) and isinstance(node, ast.Name | ast.Attribute):
            yield ast.unparse(node).removeprefix("self.")


def test_every_public_name_has_a_test():
    statements = ast.parse(inspect.getsource(compat)).body
    names = {name for statement in statements for name in list(defined_names(statement))[:1]}
    tests = [name.replace("_", "") for name in globals() if name.startswith("test_")]
    prefixes = {name: "test" + name.replace("_", "").lower() for name in names if not name.startswith("_")}
    assert "current_raw_stream" in prefixes
    assert not [name for name, prefix in prefixes.items() if not any(test.startswith(prefix) for test in tests)]


LIBRARIES = {"torch", "triton", "accelerate", "transformers"}
NAMED_TUPLE_API = {"_replace", "_asdict", "_fields", "_field_defaults", "_make"}
# These have no underscore, and are in no library's documented interface.
INTERNAL = {"core_model_loading", "dynamic_module_utils", "activation_relu_or_gelu", "packed_metadata"}


def private_uses(tree, own):
    """Yield the line and name of each private attribute or import that is not among the package's `own` names."""
    for node in ast.walk(tree):
        names = set()
        if isinstance(node, ast.Attribute):
            root = ast.unparse(node).partition(".")[0]
            names = {node.attr} - (set() if root in LIBRARIES else own)
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "setattr", "hasattr", "delattr"):
            names = {node.args[1].value} - own if isinstance(node.args[1], ast.Constant) else set()
        elif isinstance(node, ast.Import | ast.ImportFrom):
            paths = (f"{getattr(node, 'module', '')}.{alias.name}".strip(".").split(".") for alias in node.names)
            names = {part for path in paths if path[0] in LIBRARIES for part in path}
        for name in names - NAMED_TUPLE_API:
            if name in INTERNAL or (name.startswith("_") and not name.endswith("__")):
                yield node.lineno, name


@pytest.mark.parametrize(
    "line",
    [
        "torch._C.f()",
        "model._hf_hook = None",
        "getattr(model, '_orig_mod', model)",
        "super()._apply(f)",
        "torch._own(f)",
        "import torch._dynamo",
        "from transformers.core_model_loading import f",
    ],
)
def test_the_scan_finds_each_kind_of_private_use(line):
    assert list(private_uses(ast.parse(line), {"_own"}))


def test_the_scan_allows_a_call_on_super_of_the_packages_own_name():
    assert not list(private_uses(ast.parse("super()._own(f)"), {"_own"}))


def test_no_other_module_makes_a_private_call():
    package = Path(compat.__file__).parent
    trees = {path: ast.parse(path.read_text()) for path in package.rglob("*.py") if path != package / "compat.py"}
    own = {name for tree in trees.values() for name in defined_names(tree)} - INTERNAL - set(dir(nn.Module()))
    found = [
        f"{path.relative_to(package)}:{line} {name}"
        for path, tree in trees.items()
        for line, name in private_uses(tree, own)
    ]
    assert not found, "\n".join(found)
