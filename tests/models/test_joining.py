"""Layers that read one input run as one. The reference is a copy of the module from before they were joined."""

import copy
import gc
import io
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from accelerate import cpu_offload
from accelerate.utils import id_tensor_storage
from torch import nn
from torch.utils.checkpoint import checkpoint as recomputed

import blrinfer
from blrinfer.formats.codecs import CODECS
from blrinfer.formats.rotated import RotatedLayout
from blrinfer.formats.trellis import Trellis
from blrinfer.kernels import ops
from blrinfer.models import joining
from blrinfer.models.joining import join_layers
from blrinfer.models.linear import CompressedLinear
from blrinfer.models.siblings import sharing_layers
from tests import tiny
from tests.converters.test_bits import one_block
from tests.kernels.cases import layout, relative_error
from tests.models.released import FOLDER
from workbench.synthetic import random_weight

WIDTH = 64
FORMS = {
    "plain": (layout([32, 32], [WIDTH], [[16], [0]]), "float"),
    "inner": (layout([64], [WIDTH], [[24]], [[16]]), "float"),
    "outer": (layout([64], [WIDTH], [[24]], [[16]], "outer"), "float"),
    "grid": (layout([64], [32, 32], [[8, 16]]), "float"),
    "int8": (layout([64], [WIDTH], [[16]]), "int8"),
    "int4": (layout([32, 32], [WIDTH], [[8], [16]]), "int4"),
    "coded": (RotatedLayout((64,), (WIDTH,), ((WIDTH,),), ((WIDTH,),), alignment=16, rotation=64), "trellis"),
    "coded-low": (
        RotatedLayout((32, 32), (WIDTH,), ((10,), (32,)), ((0,), (0,)), alignment=16, rotation=64),
        "trellis",
    ),
}
MIXED, CODED = ("inner", "dense", "outer"), ("coded", "coded-low", "coded")


def member(form, bias):
    if form == "dense":
        return nn.Linear(WIDTH, 64, bias)
    shape, codec = FORMS[form]
    weight = random_weight(shape, torch.float32, "cpu", Trellis() if codec == "trellis" else CODECS[codec])
    if codec == "trellis":
        weight.tensors["input_scales"].copy_(torch.linspace(0.5, 1.5, WIDTH))
    return CompressedLinear(weight, torch.randn(64) if bias else None)


class Attention(nn.Module):
    def __init__(self, forms):
        super().__init__()
        self.q, self.k, self.v = map(member, forms, (True, False, True))
        self.o = member(forms[0], False)

    def forward(self, x, memory=None, between=None):
        q = self.q(x)
        if between:
            between(x)
        source = x if memory is None else memory
        return self.o((q.view(-1, 8) * self.k(source).view(-1, 8) + self.v(source).view(-1, 8)).view(x.shape))


def pair(forms=MIXED):
    plain = Attention(forms).eval()
    return join_layers(copy.deepcopy(plain)), plain


def inputs():
    return torch.randn(2, 3, WIDTH, generator=torch.Generator().manual_seed(1))


@pytest.fixture
def products(monkeypatch):
    """Runs a call without gradients, and returns the number of outputs of each product in it."""

    def products(call, *args):
        found = []

        def noting(function):
            return lambda *args: found.append((y := function(*args)).shape[-1]) or y

        with monkeypatch.context() as patch, torch.no_grad():
            patch.setattr(ops, "linear", noting(ops.linear))
            patch.setattr(nn.functional, "linear", noting(nn.functional.linear))
            call(*args)
        return found

    return products


@torch.no_grad()
def assert_alike(joined, plain, dtype=torch.float32, **options):
    torch.testing.assert_close(*(own(inputs().to(dtype), **options) for own in (joined, plain)), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("forms", "expected"),
    [
        (MIXED, [192, 64]),
        (CODED, [192, 64]),
        (("dense", "plain", "dense"), [192, 64]),
        (("int4",) * 3, [192, 64]),
        (("int8", "int4", "int8"), [128, 64, 64]),
        (("coded", "dense", "outer"), [64, 128, 64]),
        (("grid",) * 3, [64] * 4),
    ],
)
def test_members_of_one_codec_are_one_product(forms, expected, products):
    joined, plain = pair(forms)
    assert products(joined, inputs()) == products(joined, inputs()[:1, :1]) == expected
    assert_alike(joined, plain)
    torch.testing.assert_close(joined.state_dict(), plain.state_dict(), rtol=0, atol=0)
    assert list(dict(joined.named_modules())) == list(dict(plain.named_modules()))


@pytest.mark.parametrize("forms", [MIXED, CODED])
def test_members_share_the_stacked_memory_and_do_not_look_tied(forms, products):
    joined, plain = pair(forms)
    for module in (joined, plain):
        for name, parameter in module.named_parameters():
            if "input_scales" not in name:
                parameter.data.add_(1)
    assert_alike(joined, plain)
    assert products(joined, inputs()) == [192, 64]
    tensors = [tensor for tensor in joined.state_dict().values() if tensor.numel()]
    assert len({id_tensor_storage(tensor) for tensor in tensors}) == len(tensors)
    assert all(tensor.untyped_storage().nbytes() == tensor.nbytes for tensor in tensors)


class Gated(Attention):
    def forward(self, x):
        self.seen.append((q := self.q(x)).is_contiguous())
        return self.o(q * self.k(x) + self.v(x))


class Projections(Attention):
    def forward(self, x):
        return self.q(x), self.k(x), self.v(x)


@torch.no_grad()
def test_outputs_are_slices_only_where_nothing_else_sees_them():
    (plain := Gated(MIXED).eval()).seen = []
    assert_alike(joined := join_layers(copy.deepcopy(plain)), plain)
    joined.q.register_forward_hook(lambda _, args, y: y.view(-1).view(y.shape))
    assert_alike(joined, plain)
    assert joined.seen[-2:] == [False, True]
    assert all(y.is_contiguous() for y in join_layers(Projections(MIXED).eval())(inputs()))


@pytest.mark.parametrize("options", [{"bits": 3}, {"bits": 2, "keep": 0.5}, {"keep": 0.5}], ids=str)
def test_the_converter_s_layers_that_read_one_input_are_one_product_with_no_copy(options, products):
    model = blrinfer.compress(one_block(64, 192), tokenizer=tiny.tokenizer(), samples=2, seq_len=32, **options)
    attention, mlp = (block := model.model.layers[0]).self_attn, block.mlp
    expected = [attention.o_proj.out_features, mlp.down_proj.out_features, model.config.vocab_size]
    for layers in ((attention.q_proj, attention.k_proj, attention.v_proj), (mlp.gate_proj, mlp.up_proj)):
        expected.append(sum(layer.out_features for layer in layers))
    assert sorted(products(tiny.logits, model)) == sorted(expected)
    assert sharing_layers(attention)[1] and sharing_layers(mlp)[1]


@pytest.mark.parametrize("bits", [6, 7, 9])
def test_q_k_and_v_are_one_product_at_rates_between_two_codecs(bits, products):
    """Chosen layer by layer, v would take a dearer codec than q and k."""
    model = blrinfer.compress(tiny.model(dtype=torch.bfloat16), bits=bits, **tiny.QUICK)
    attention = model.model.layers[0].self_attn
    width = sum(layer.out_features for layer in (attention.q_proj, attention.k_proj, attention.v_proj))
    assert products(tiny.logits, model).count(width) == len(model.model.layers)


def test_a_long_input_runs_each_member_alone(products, monkeypatch):
    monkeypatch.setattr(joining, "MOST_OUTPUTS", 5 * 192)
    joined, _ = pair()
    assert products(joined, inputs()) == [64] * 4
    assert products(joined, inputs()[0]) == [192, 64]


@pytest.mark.parametrize("options", [{"memory": torch.ones(2, 3, WIDTH)}, {"between": torch.Tensor.neg_}])
def test_another_input_gives_its_own_result_and_ends_the_waste(options, products):
    joined, plain = pair()
    assert_alike(joined, plain, **options)
    assert products(joined, inputs()) == [64] * 4


def test_a_member_that_is_called_from_outside_runs_alone(products):
    assert products(pair()[0].q, inputs()) == [64]


def test_layers_whose_input_always_changes_between_them_are_not_joined(products):
    class Changing(Attention):
        def forward(self, x):
            return super().forward(x, between=torch.Tensor.neg_)

    joined = join_layers(copy.deepcopy(plain := Changing(MIXED).eval()))
    with torch.inference_mode():
        assert_alike(joined, plain)
        assert products(joined, inputs()) == [64, 128, 64]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("hook", ["before", "after", "output"])
def test_hooks_see_and_change_what_they_would_have(mode, hook):
    joined, plain = pair()
    for module in (joined, plain):
        if hook == "before":
            module.k.register_forward_pre_hook(lambda _, args: args[0].mul_(2))
        else:
            module.k.register_forward_hook(lambda _, args, y: (args[0] if hook == "after" else y).mul_(2))
    with mode():
        assert_alike(joined, plain)


@pytest.mark.parametrize("fails", [False, True])
@torch.no_grad()
def test_nothing_is_held_after_a_call(fails, products):
    (joined, _), x, seen = pair(), inputs(), []
    joined.q.register_forward_hook(lambda _, args, y: seen.append(weakref.ref(y)))
    seen.append(weakref.ref(x))
    try:
        joined(x, between=lambda _: 1 / (not fails))
    except ZeroDivisionError:
        assert fails
    del x
    assert [reference() for reference in seen] == [None, None]
    assert products(joined, inputs()) == [192, 64]


def test_a_joined_module_is_freed_without_the_collector():
    gc.disable()
    try:
        layer = weakref.ref(pair()[0].q)
        assert layer() is None
    finally:
        gc.enable()


def test_replaced_members_are_freed_and_new_ones_are_joined(products):
    (joined, _), other = pair(), Attention(MIXED).eval()
    old = weakref.ref(joined.q.outer)
    joined.q, joined.v, joined.o, other.k = copy.deepcopy((other.q, other.v, other.o, joined.k))
    assert old() is None
    assert_alike(join_layers(joined), other)
    assert products(joined, inputs()) == [192, 64]


@pytest.mark.parametrize("forms", [MIXED, CODED])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_it_is_joined_again_after_a_move_a_copy_and_a_load(forms, mode, products):
    with mode():
        joined, plain = pair(forms)
        assert_alike(joined.double(), plain.double(), torch.float64)
        assert products(joined, inputs().double()) == [192, 64]
        assert_alike(joined := copy.deepcopy(joined.float()), plain.float())
        assert products(joined, inputs()) == [192, 64]
        for assign in (False, True):
            joined.load_state_dict(copy.deepcopy(other := Attention(forms)).state_dict(), assign=assign)
            assert_alike(joined, other)
            assert products(joined, inputs()) == [192, 64]


def test_it_pickles(products):
    joined, plain = pair()
    torch.save(joined, file := io.BytesIO())
    assert_alike(loaded := torch.load(io.BytesIO(file.getvalue()), weights_only=False), plain)
    assert products(loaded.cpu(), inputs()) == [192, 64]


CHANGES = {
    "data": lambda module: setattr(module.v.outer, "data", module.v.outer.data.flip(0)),
    "bias": lambda module: setattr(module.k, "bias", nn.Parameter(torch.ones(64))),
    "module": lambda module: setattr(module, "k", nn.Identity()),
    "scales": lambda module: module.k.input_scales.neg_(),
    "state": lambda module: module.load_state_dict({"q.input_scales": torch.ones(WIDTH)}, strict=False),
    "parametrized": lambda module: nn.utils.parametrize.register_parametrization(module.v, "outer_scales", nn.Tanh()),
    "offloaded": lambda module: cpu_offload(module, torch.device("cpu")),
    "shared": nn.Module.share_memory,
}


@pytest.mark.parametrize("change", CHANGES)
@torch.no_grad()
def test_a_change_to_a_member_shows(change):
    joined, plain = pair(CODED)
    assert_alike(joined, plain)
    for module in (joined, plain):
        CHANGES[change](module)
    assert_alike(joined, plain)
    assert_alike(joined.cpu() if change != "offloaded" else joined, plain)
    assert joined.q.bias.is_meta or joined.q.bias.is_shared() == (change == "shared")


@pytest.mark.parametrize("forms", [MIXED, CODED])
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_training_takes_the_same_steps(forms, reentrant):
    joined, plain = pair(forms)
    for module in (joined, plain):
        x = inputs().requires_grad_()
        y = module.train()(x) if reentrant is None else recomputed(module.train(), x, use_reentrant=reentrant)
        y.square().mean().backward()
        for parameter in module.eval().parameters():
            if parameter.grad is not None:
                parameter.data.sub_(0.01 * parameter.grad.sign())
    torch.testing.assert_close(joined.state_dict(), plain.state_dict(), rtol=0, atol=0)
    assert_alike(joined, plain)


def test_it_compiles_as_one_graph():
    joined, plain = pair()
    assert_alike(torch.compile(joined, fullgraph=True, backend="aot_eager"), plain)


def test_two_threads_each_get_their_own_outputs():
    (joined, plain), both = pair(), threading.Barrier(2, timeout=60)
    run = torch.no_grad()(lambda x: joined(x, between=lambda _: both.wait()))
    with ThreadPoolExecutor(2) as threads:
        found = list(threads.map(run, xs := [inputs(), inputs().flip(0)]))
    torch.testing.assert_close(found, list(map(plain, xs)), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("way", ["compress", "load", "from_pretrained", "lora", "format-1"])
def test_each_way_to_get_a_model_joins_its_attention(way, checkpoint, products):
    if way == "compress":
        model = tiny.compressed()
    elif way == "from_pretrained":
        model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint)
    else:
        model = blrinfer.load(FOLDER / "pivoted" if way == "format-1" else checkpoint, dtype=torch.float32)
    config = model.config
    if way == "lora":
        peft = pytest.importorskip("peft")
        model = peft.get_peft_model(model, peft.LoraConfig(r=1, target_modules="all-linear", init_lora_weights=False))
    found = [width for width in products(tiny.logits, model.eval()) if width > 1]
    heads = config.num_attention_heads + 2 * config.num_key_value_heads
    assert found.count(heads * config.hidden_size // config.num_attention_heads) == config.num_hidden_layers
    tokens = torch.tensor([[0, 5, 6, 7]])
    torch.testing.assert_close(torch.no_grad()(model)(tokens).logits, model(tokens).logits, rtol=1e-4, atol=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("forms", [MIXED, CODED])
@torch.no_grad()
def test_on_a_gpu_it_takes_no_more_memory_and_replays_from_a_graph(forms, products):
    (joined, plain), sizes = pair(forms), []
    for module in (plain, joined):
        before = torch.cuda.memory_stats().get("requested_bytes.all.current", 0)
        module.to("cuda", torch.bfloat16)
        sizes.append(torch.cuda.memory_stats()["requested_bytes.all.current"] - before)
    assert sizes[1] - sizes[0] < 4096  # which leaves room for the group's table
    x = inputs().to("cuda", torch.bfloat16)
    assert products(joined, x) == [192, 64]
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = joined(x)
    x.neg_()
    graph.replay()
    assert relative_error(y, plain(x)) < 0.02
