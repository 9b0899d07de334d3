"""What the user asks of the converter, and the fixed choices of its method."""

from dataclasses import dataclass, field, replace
from os import PathLike
from typing import Any, NamedTuple

from blrinfer.converters.recipe import Recipe
from blrinfer.errors import BlrinferError, option
from blrinfer.formats.codecs import CODECS, FLOAT, Codec
from blrinfer.formats.grid import Grid, Shards, Tiling
from blrinfer.formats.trellis import ACTIVATIONS
from blrinfer.models.embeddings import EMBEDDING_BITS

_UNPRUNED_BITS = 3  # from here up a coarser code costs less than lost neurons, so the survey saves itself their widths
TRELLIS = CODECS["trellis"]
_SIZE_FLAGS = ("bits", "fit_gpu", "max_size")
STRUCTURE_CHOICES = ("auto", "tlr", "lowrank", "monarch", "blast")


@dataclass(frozen=True)
class Method:
    """Users get the defaults. The quality study changes some of them, for its baselines."""

    use_fisher: bool = True  # weigh errors by the Fisher matrix as well as by the Hessian
    global_allocation: bool = True  # otherwise every layer keeps the same share
    correct_drift: bool = True
    gradient_share: float = 0.0  # of each loss that weighs its rows by their squared gradients, and not alike
    hessian_prior: float = 0.0  # of the mean diagonal, for channels that the samples have missed. Many samples get less
    fisher_prior: float = 0.0
    outlier_ratio: float = 2.0  # of a token's error to its window's 90th percentile, above which it counts for less
    prune: bool = True  # let an MLP leave out its least important neurons
    pruning_penalty: float = 1.3  # times its loss. Reconstruction wins back less of a lost neuron than of a lost rank
    strips: int = 4  # at most; more than four pivoted strips would not fit the Hopper kernel
    most_kept: float = 0.9  # of a tile, by `auto`. Factors that save less do not pay for a layer's second launch
    sweeps: int = 4
    reconstruction_epochs: int = 8  # at most
    reconstruction_rate: float = 0.045  # Adam's step, in units of the fit's RMS error
    hessian_damping: float = 0.01  # of the median diagonal, at the least
    fisher_damping: float = 0.1
    sampled_fisher_damping: float = 1.0  # with a budget in bytes, on the model's own text, which is not the user's
    state_bits: int = 14  # of the trellis code, where a GPU searches it
    host_state_bits: int = 8  # elsewhere. Each bit more doubles the search
    trained_below: float = 0.95  # the keep of a trellis-coded block, under which its tiles are reconstructed first
    scale_epochs: int = 2  # of reconstruction after trellis coding, at most
    scale_rate: float = 0.1  # Adam's step for a scale, in units of the code's relative RMS error


@dataclass(frozen=True)
class Config:
    keep: float = 0.8
    structure: str = "auto"
    grid: Grid | None = None
    calibration: str = "self"
    samples: int | None = None
    seq_len: int | None = None
    seed: int = 0
    images: str | None = None  # a folder, which a vision-language model calibrates on beside its text
    towers: bool = False  # whether to compress those beside the main one, such as a vision tower
    method: Method = field(default_factory=Method)
    recipe: Recipe = field(default_factory=Recipe)
    factor_dtype: str = "auto"
    embedding_dtype: str = "auto"
    max_size: int | None = None  # of all the checkpoint's files. With it, a keep of 1 is no cap
    bits: float | None = None  # that the linear layers store for each of the source's weights. Likewise
    fit_gpu: int | None = None  # the memory of the card that is to run the result. A job turns it into `max_size`
    context: int | None = None  # the tokens that are to fit there
    tensor_parallel: int = 1
    shards: Shards | None = None  # where that cuts one layer, in the config for that layer
    activation_dtype: str = "auto"

    def __post_init__(self) -> None:
        if not 0 < self.keep <= 1:
            hint = f"; for {self.keep:g}%, pass {self.keep / 100:g}" if 1 < self.keep <= 100 else ""
            raise BlrinferError(f"{option('keep')} is a share above 0 and at most 1, and {self.keep:g} was given{hint}")
        if self.bits is not None and not 1 <= self.bits <= 16:
            raise BlrinferError(f"{option('bits')} is a number from 1 to 16, and {self.bits:g} was given")
        if self.context is not None and self.fit_gpu is None:
            raise BlrinferError(f"{option('context')} says what must fit a card, so it needs {option('fit_gpu')}")
        if self.fit_gpu is not None and self.tensor_parallel > 1:
            raise BlrinferError(f"{option('fit_gpu')} is for one card; for several, give {option('max_size')}")
        choices = {
            "structure": STRUCTURE_CHOICES,
            "factor_dtype": (
                "auto",
                *(name for name, codec in CODECS.items() if codec.quantized and not codec.searched),
            ),
            "embedding_dtype": ("auto", FLOAT.name, *EMBEDDING_BITS),
            "activation_dtype": ("auto", *ACTIVATIONS),
        }
        for name, known in choices.items():
            if getattr(self, name) not in known:
                raise BlrinferError(f"{option(name)} takes {', '.join(known)}, and {getattr(self, name)!r} was given")
        if self.structure == "lowrank" and self.grid not in (None, Grid()):
            raise BlrinferError(f"the lowrank structure has one tile a layer; drop {option('grid')}, or choose tlr")
        check_counts(self, samples=1, tensor_parallel=1, context=1)
        if self.tensor_parallel > 1 and self.structure in ("lowrank", "blast"):
            raise BlrinferError(
                f"every shard of a {self.structure} layer needs the whole of one factor; "
                f"drop {option('tensor_parallel')}, or choose another {option('structure')}"
            )
        if self.structure == "blast" and self.codecs != [FLOAT]:
            dropped = f"{option('factor_dtype')}, {option('bits')}, {option('max_size')} and {option('fit_gpu')}"
            raise BlrinferError(f"BLAST's factors stay in the model's type; drop {dropped}")
        if self.activation_dtype == "int8" and TRELLIS not in self.codecs:
            sizes = f"{option('bits')}, {option('max_size')} or {option('fit_gpu')}"
            raise BlrinferError(
                f"{option('activation_dtype', 'int8')} is for trellis-coded layers, which take {sizes}, "
                f"no {option('factor_dtype')}, and another structure than monarch or blast"
            )
        if self.counts_bytes and not self.global_allocation:
            raise BlrinferError(
                f"{option(self.size_flag)} compares layers, so it needs calibration and no recipe's ranks"
            )

    @classmethod
    def from_options(
        cls,
        keep: float | None,
        structure: str | None,
        grid: str | None,
        recipe: str | PathLike[str] | None,
        **more: Any,
    ) -> "Config":
        """Combine what the user has given, what a recipe gives and the defaults, in that order of precedence."""
        chosen = Recipe() if recipe is None else Recipe.read(recipe)
        if keep is not None and chosen.ranks:
            raise BlrinferError(f"the recipe's ranks set the size; drop {option('keep')}")
        if len(sizes := [name for name in _SIZE_FLAGS if more.get(name) is not None]) > 1:
            raise BlrinferError(f"{option(sizes[0])} and {option(sizes[1])} both set the size; drop one")
        default = 1.0 if sizes else cls.keep
        keep = next(share for share in (keep, chosen.keep, default) if share is not None)
        cut = None if (text := chosen.grid if grid is None else grid) is None else Grid.parse(text)
        structure = (chosen.structure or cls.structure) if structure is None else structure
        return cls(keep, structure, cut, recipe=chosen, **more)

    def tiling(self, height: int, width: int, hidden_size: int) -> Tiling:
        """Return a layer's tiles. By default they are strips no shorter than the hidden size: finer ones fit worse."""
        default = {"lowrank": Grid(), "monarch": Grid(4, 4), "blast": Grid(4, 4)}.get(self.structure)
        strips = Grid(max(1, min(self.method.strips, max(height, width) // hidden_size)), strips=True)
        rotated = any(codec.searched for codec in self.codecs)
        return (self.grid or default or strips).over(height, width, rotated, self.shards)

    def damped_for(self, rows: int, hidden_size: int, fisher_too: bool) -> "Config":
        """Return the config for statistics of that many rows. With few a channel, small eigenvalues are chance."""
        damping = max(self.method.hessian_damping, min(1.0, 8 * hidden_size / max(1, rows)))
        sampled = self.calibration == "self" and self.counts_bytes and not fisher_too
        least = self.method.sampled_fisher_damping if sampled else self.method.fisher_damping
        fisher_damping = max(least, damping * fisher_too)
        priors = {name: getattr(self.method, name) * damping**0.5 for name in ("hessian_prior", "fisher_prior")}
        method = replace(self.method, hessian_damping=damping, fisher_damping=fisher_damping, **priors)
        return replace(self, method=method)

    @property
    def codecs(self) -> list[Codec]:
        """The codecs that a layer may take."""
        if self.factor_dtype != "auto":
            return [CODECS[self.factor_dtype]]
        if not self.counts_bytes:
            return [FLOAT]
        codecs = [codec for codec in CODECS.values() if codec.automatic]
        return codecs + [TRELLIS] * (self.structure not in ("monarch", "blast"))

    @property
    def counts_bytes(self) -> bool:
        return any(getattr(self, name) is not None for name in _SIZE_FLAGS)

    @property
    def size_flag(self) -> str:
        """The option that limits the bytes."""
        return next((name for name in _SIZE_FLAGS if getattr(self, name) is not None), "max_size")

    @property
    def calibrates(self) -> bool:
        return self.calibration != "none"

    @property
    def truncates(self) -> bool:
        return self.keep < 1 or self.counts_bytes

    @property
    def chooses_grid(self) -> bool:
        return self.structure == "auto" and self.grid is None

    @property
    def global_allocation(self) -> bool:
        """Whether layers compete for one budget. Without Fisher matrices their losses cannot be compared."""
        return self.method.global_allocation and self.calibrates and not self.recipe.ranks

    @property
    def prunes(self) -> bool:
        """Whether MLPs may lose neurons, which takes drift correction to make up for them."""
        if self.keep == 1 and (self.bits or 0) >= _UNPRUNED_BITS:
            return False
        return self.chooses_grid and self.method.prune and self.global_allocation and self.method.correct_drift


class Offload(NamedTuple):
    """How a block is converted on a device that cannot hold all of it: what is not in use rests on the host."""

    most_trained: int  # weights that one pass of the reconstruction moves


RECOVERY_METHODS = ("tiles", "frozen")  # from the fullest to the smallest


@dataclass(frozen=True)
class RecoveryConfig:
    """A field left at None takes a default that depends on the device."""

    text: str = "self"
    steps: int | None = None
    samples: int | None = None  # windows that the teacher samples
    seq_len: int | None = None
    batch_size: int | None = None  # windows a step, for each process
    # Adam's peak step, in units of the RMS error that explains the divergence. All layers move at once, so a deep
    # model overshoots at a step that suits one block.
    rate: float = 0.005
    gradient_checkpointing: bool = False
    seed: int = 0
    method: str = "auto"
    images: str | None = None  # a folder, for a vision-language model to describe

    def __post_init__(self) -> None:
        check_counts(self, steps=1, batch_size=1, samples=1 if self.text == "self" else 0)
        if self.method not in (known := ("auto", *RECOVERY_METHODS)):
            raise BlrinferError(f"{option('method')} takes {', '.join(known)}, and {self.method!r} was given")
        if not 0 < self.rate < float("inf"):
            raise BlrinferError(f"{option('rate')} must be above 0, and {self.rate:g} was given")


def check_counts(config: Config | RecoveryConfig, **least: int) -> None:
    """Refuse a named field that is under its bound, and a seed that torch would not take."""
    for name, bound in (least | {"seed": 0}).items():
        if (value := getattr(config, name)) is not None and value < bound:
            raise BlrinferError(f"{option(name)} must be at least {bound}, and {value} was given")
    if config.seed >= 2**63:
        raise BlrinferError(f"{option('seed')} must be under 2**63, and {config.seed} was given")
