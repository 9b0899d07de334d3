"""The quantized head's kernel, against float64."""

import copy

import pytest
import torch
from torch import nn

from blrinfer.kernels import backends
from blrinfer.models import embeddings
from blrinfer.models.embeddings import EMBEDDING_BITS, QuantizedHead
from tests.kernels.cases import TOLERANCE, relative_error
from tests.kernels.test_compile import SMALL_CARD_SHARED_BYTES, compile_only
from workbench.graphs import captured


def random_head(rows, width, storage, dtype, device="cpu"):
    head = QuantizedHead(nn.Linear(width, rows), storage)
    codes = torch.randint(256, head.weight.shape, dtype=torch.uint8).view(head.weight.dtype)
    tensors = {name: torch.rand(own.shape) + 0.5 for name, own in head.named_parameters() if name != "weight"}
    head.load_state_dict(tensors | {"weight": codes, "scales": tensors["scales"] / 2**head.bits}, assign=True)
    return head.to(device, dtype).requires_grad_(False)


def check(head, x, logits):
    exact = copy.deepcopy(head).cpu().double()
    weight = exact.to_dense()
    assert relative_error(logits.cpu(), x.cpu().double() @ weight.T + exact.bias) < TOLERANCE[x.dtype]


def check_head(storage, dtype, device, monkeypatch):
    """Check shapes that fill no tile, with torch's product out of reach."""
    monkeypatch.delattr(embeddings, "_multiply_in_torch")
    for rows, width, tokens in ((131, 300, (1,)), (67, 20, (2, 9)), (150, 160, (70,))):
        head = random_head(rows, width, storage, dtype, device)
        check(head, x := torch.randn(*tokens, 2 * width, dtype=dtype, device=device)[..., ::2], head(x))


@pytest.mark.parametrize(("capability", "tokens"), [(86, 64), (90, 1)])
@pytest.mark.parametrize("storage", EMBEDDING_BITS)
def test_levels_stay_in_registers_on_a_small_card(storage, capability, tokens, monkeypatch):
    built = compile_only(monkeypatch, capability)
    monkeypatch.setattr(backends, "card_of", lambda _: backends.Card(capability // 10, 84))
    random_head(64, 4096, storage, torch.bfloat16)(torch.randn(tokens, 4096, dtype=torch.bfloat16))
    (kernel,) = built
    assert kernel.metadata.shared <= SMALL_CARD_SHARED_BYTES
    loop = kernel.asm["ttgir"].split("scf.for")[1].split("scf.yield")[0]
    assert "async_copy" in loop and "local_alloc" not in loop and "mma" in kernel.asm["ptx"]


@pytest.mark.parametrize("reason", ["back end", "gradient", "width", "tokens"])
def test_torch_runs_what_the_kernel_does_not_take(reason, monkeypatch):
    built = compile_only(monkeypatch, 86)
    monkeypatch.setattr(backends, "card_of", lambda _: backends.Card(8, 84))
    monkeypatch.setenv("BLRINFER_BACKEND", "torch" if reason == "back end" else "auto")
    head = random_head(9, 22 if reason == "width" else 24, "int8", torch.float16)
    x = torch.randn(1025 if reason == "tokens" else 2, head.width, dtype=torch.float16)
    check(head, x, logits := head(x.requires_grad_(reason == "gradient")))
    assert not built and logits.requires_grad == (reason == "gradient")


def test_a_head_compiles_whole():
    head, x = random_head(9, 40, "int5", torch.float32), torch.randn(2, 3, 40)
    check(head, x, torch.compile(head, fullgraph=True, backend="aot_eager")(x))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("storage", EMBEDDING_BITS)
def test_on_a_gpu(storage, dtype, monkeypatch):
    check_head(storage, dtype, "cuda", monkeypatch)
    head, x, results = random_head(1003, 576, storage, dtype, "cuda"), torch.zeros(3, 576).to("cuda", dtype), []
    replay = captured([lambda: results.append(head(x))])
    x.normal_()
    replay()
    check(head, x, results[-1])
