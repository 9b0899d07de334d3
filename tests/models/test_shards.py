"""A rank's part of a layer in vLLM, which needs no vLLM to compute."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import pad

from blrinfer.integrations.vllm.shards import ABSENT, Shard
from tests.formats.test_weight import LAYOUTS, STRUCTURES, random_weight


def indices(length):
    """A range, as a rank usually gets, or any indices in any order with pruned ones among them."""
    ends = st.lists(st.integers(0, length), min_size=2, max_size=2, unique=True).map(sorted)
    scattered = st.lists(st.integers(0, length - 1), min_size=1, max_size=9, unique=True)
    return (ends.map(lambda pair: range(*pair)) | scattered.map(lambda own: [*own, ABSENT, ABSENT])).map(torch.tensor)


@pytest.mark.parametrize(
    ("structure", "codec"), [*((name, "float") for name in STRUCTURES), ("tlr", "int4"), ("rotated", "trellis")]
)
@settings(max_examples=12)
@given(data=st.data())
def test_a_shard_multiplies_by_its_rows_and_columns(structure, codec, data):
    weight = random_weight(data.draw(LAYOUTS[structure]), codec)
    rows, columns = (data.draw(indices(length)) for length in weight.shape)
    x = torch.randn(3, len(columns), dtype=torch.float64)
    expected = x @ pad(weight.to_dense(), (0, 1, 0, 1))[rows][:, columns].T
    torch.testing.assert_close(Shard([(weight, rows)], columns)(x), expected, rtol=1e-9, atol=1e-9)
