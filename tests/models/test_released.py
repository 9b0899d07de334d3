import pytest
import torch
from safetensors.torch import load_file

import blrinfer
from blrinfer.formats.codecs import CODECS
from blrinfer.formats.weight import STRUCTURES
from blrinfer.models.checkpoint.summary import inspect
from blrinfer.models.embeddings import EMBEDDING_BITS
from tests import tiny
from tests.models.released import FOLDER, KINDS


@pytest.mark.parametrize("kind", KINDS)
def test_a_stored_checkpoint_gives_its_stored_logits(kind):
    assert inspect(FOLDER / kind, checksums=True)["verified_tensors"] > 10
    logits = tiny.logits(blrinfer.load(FOLDER / kind, dtype=torch.float32))[0, -4:]
    torch.testing.assert_close(logits, load_file(FOLDER / f"{kind}.logits")["logits"], rtol=0, atol=1e-3)


def test_every_kind_and_storage_has_one():
    layers = [layer for kind in KINDS for layer in inspect(FOLDER / kind)["layers"] if layer["kind"] != "dense"]
    assert {layer["kind"] for layer in layers} == set(STRUCTURES) - {"dense"}  # which has no record
    assert {layer["storage"] for layer in layers} == set(CODECS)
    assert {kind for layer in layers for kind in layer["tiles"]} >= {"pivoted", "low-rank", "dense", "blast"}
    assert {layer.get("pivot_side") for layer in layers if "pivoted" in layer["tiles"]} == {"inner", "outer"}
    coded = [layer for layer in layers if layer["storage"] == "trellis"]
    assert {kind for layer in coded for kind in layer["tiles"]} >= {"low-rank", "dense"}
    assert {inspect(FOLDER / kind)["embeddings"] for kind in KINDS} == {"float", *EMBEDDING_BITS}
