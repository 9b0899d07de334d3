"""The solver's choice of codecs, on made-up options."""

import math

import torch

from blrinfer.converters.allocation.solver import DENSE, Candidate, Encoding, Options, solve


def layer(energy, values=100):
    """One tile, empty or dense: exact at 2 bytes a value, or with 1% of its energy lost at 1 byte and 10 more."""

    def tile(noise):
        return Options([0, DENSE], *torch.tensor([[0, values], [energy, noise * energy]], dtype=torch.float64))

    return [Encoding("float", 2, [tile(0)]), Encoding("int8", 1, [tile(0.01)], 10)]


def solved(layers, nbytes, groups=()):
    (choice,) = solve([[Candidate(layers, groups=groups)]], math.inf, nbytes, "bits")
    return {name: (encoding.codec, pick) for name, (encoding, (pick,)) in choice.layers.items()}


def test_a_group_takes_one_codec_and_what_it_leaves_goes_to_another_layer():
    layers = {"q": layer(4), "v": layer(9), "o": layer(3)}
    assert solved(layers, 420) == {"q": ("int8", 1), "v": ("float", 1), "o": ("int8", 1)}
    assert solved(layers, 420, [["q", "v"]]) == {"q": ("int8", 1), "v": ("int8", 1), "o": ("float", 1)}


def test_an_empty_member_pays_no_overhead():
    assert solved({"q": layer(0.001), "v": layer(1000)}, 110, [["q", "v"]]) == {"q": ("float", 0), "v": ("int8", 1)}


def test_a_member_that_is_not_worth_its_overhead_is_left_empty():
    layers = {"q": layer(0.5, 1), "v": layer(100), "o": layer(10)}
    layers["q"][0].tiles[0].losses[1] = math.inf  # so that only int8 could store it
    assert solved(layers, 220, [["q", "v"]]) == {"q": ("float", 0), "v": ("int8", 1), "o": ("int8", 1)}


def test_the_bytes_are_never_exceeded():
    generator = torch.Generator().manual_seed(0)
    for _ in range(100):
        energies, sizes = torch.rand(5, generator=generator) ** 6, torch.randint(5, 200, (5,), generator=generator)
        layers = dict(zip("qkvod", map(layer, energies.tolist(), sizes.tolist()), strict=True))
        nbytes = int(torch.randint(2 * int(sizes.sum()), (), generator=generator))
        found = solved(layers, nbytes, ["qkv"])
        pairs = zip(found.values(), sizes.tolist(), strict=True)
        assert sum(pick * size + 10 if codec == "int8" else 2 * pick * size for (codec, pick), size in pairs) <= nbytes
        assert len({codec for codec, pick in map(found.get, "qkv") if pick}) <= 1
