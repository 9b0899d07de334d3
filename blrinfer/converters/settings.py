"""What the user asks of the converter, and the fixed choices of its method."""

from dataclasses import dataclass, field, replace
from os import PathLike
from typing import Any

from blrinfer.converters.recipe import Recipe
from blrinfer.errors import BlrinferError
from blrinfer.formats.grid import Grid, Tiling
from blrinfer.formats.quantized import FLOAT, STORAGES

STRUCTURES = ("auto", "tlr", "lowrank", "monarch", "blast")


@dataclass(frozen=True)
class Method:
    """Users get the defaults. The quality study changes some of them, for its baselines."""

    two_sided: bool = True  # weigh errors by the loss's gradients as well as by the inputs
    global_price: bool = True  # otherwise every layer keeps the same share
    correct_drift: bool = True
    narrow: bool = True  # let an MLP leave out its least important neurons
    narrowing_cost: float = 1.3  # times its loss. Refinement wins back less of a lost neuron than of a lost rank
    strips: int = 4  # at most; more than four pivoted strips would not fit the Hopper kernel
    most_kept: float = 0.9  # of a tile, by `auto`. Factors that save less do not pay for a layer's second launch
    sweeps: int = 4
    refine_epochs: int = 8  # at most
    refine_rate: float = 0.045  # Adam's step, in units of the fit's RMS error
    input_damping: float = 0.01  # of the median diagonal, at the least
    gradient_damping: float = 0.1


@dataclass(frozen=True)
class Settings:
    keep: float = 0.8
    structure: str = "auto"
    grid: Grid | None = None
    calibration: str = "self"
    samples: int | None = None
    seq_len: int | None = None
    seed: int = 0
    method: Method = field(default_factory=Method)
    recipe: Recipe = field(default_factory=Recipe)
    factor_dtype: str = "auto"
    embedding_dtype: str = "auto"
    max_size: int | None = None  # of all the checkpoint's files. With it, a keep of 1 is no cap

    def __post_init__(self) -> None:
        if not 0 < self.keep <= 1:
            hint = f"; for {self.keep:g}%, pass {self.keep / 100:g}" if 1 < self.keep <= 100 else ""
            raise BlrinferError(f"keep is a share above 0 and at most 1, and {self.keep:g} was given{hint}")
        if self.structure not in STRUCTURES:
            raise BlrinferError(f"the structure {self.structure!r} is not one of {', '.join(STRUCTURES)}")
        if self.structure == "lowrank" and self.grid not in (None, Grid()):
            raise BlrinferError("the lowrank structure has one tile a layer; drop the grid, or choose tlr")
        if self.samples is not None and self.samples < 1:
            raise BlrinferError(f"calibration needs at least 1 sample, and {self.samples} was given")
        if not 0 <= self.seed < 2**63:
            raise BlrinferError(f"the seed must be from 0 to 2**63 - 1, and {self.seed} was given")
        for name, known in (("factor_dtype", ("auto", *STORAGES)), ("embedding_dtype", ("auto", FLOAT, "int8"))):
            if getattr(self, name) not in known:
                raise BlrinferError(
                    f"the {name.replace('_', ' ')} {getattr(self, name)!r} is not one of {', '.join(known)}"
                )
        if self.structure == "blast" and self.storages != (FLOAT,):
            raise BlrinferError("BLAST's factors stay in the model's type; drop --factor-dtype and --max-size")
        if self.max_size is not None and not self.global_price:
            raise BlrinferError("--max-size weighs layers against each other, so it needs calibration and no ranks")

    @classmethod
    def asked(
        cls,
        keep: float | None,
        structure: str | None,
        grid: str | None,
        recipe: str | PathLike[str] | None,
        **more: Any,
    ) -> "Settings":
        """What a user has given, over what a recipe gives, over the defaults."""
        chosen = Recipe() if recipe is None else Recipe.read(recipe)
        if keep is not None and chosen.ranks:
            raise BlrinferError("the recipe's ranks set the size; drop keep")
        default = cls.keep if more.get("max_size") is None else 1.0
        keep = next(share for share in (keep, chosen.keep, default) if share is not None)
        cut = None if (text := chosen.grid if grid is None else grid) is None else Grid.parse(text)
        structure = (chosen.structure or cls.structure) if structure is None else structure
        return cls(keep, structure, cut, recipe=chosen, **more)

    def tiling(self, height: int, width: int, hidden_size: int) -> Tiling:
        """By default the longer side is cut into strips no shorter than the hidden size. Finer ones fit worse."""
        if self.grid is not None:
            return self.grid.over(height, width)
        if self.structure == "lowrank":
            return Grid().over(height, width)
        if self.structure in ("monarch", "blast"):
            return Grid(4, 4).over(height, width)
        strips = min(self.method.strips, max(height, width) // hidden_size)
        return Grid(max(1, strips), strips=True).over(height, width)

    def pivots(self, tiling: Tiling) -> bool:
        return self.structure == "auto" and 1 in (len(tiling.heights), len(tiling.widths))

    def for_tokens(self, tokens: int, hidden_size: int) -> "Settings":
        """With few tokens a channel, the small eigenvalues of H are chance, and need more damping."""
        damping = max(self.method.input_damping, min(1.0, 8 * hidden_size / max(1, tokens)))
        return replace(self, method=replace(self.method, input_damping=damping))

    @property
    def storages(self) -> tuple[str, ...]:
        """Those that a layer may take. fp8 is no choice for size: int8 is as small, and ten times as exact."""
        if self.factor_dtype != "auto":
            return (self.factor_dtype,)
        return (FLOAT,) if self.max_size is None else (FLOAT, "int8", "int4")

    @property
    def truncates(self) -> bool:
        return self.keep < 1 or self.max_size is not None

    @property
    def changes_layers(self) -> bool:
        return self.truncates or self.factor_dtype != "auto"

    @property
    def chooses_grid(self) -> bool:
        return self.structure == "auto" and self.grid is None

    @property
    def global_price(self) -> bool:
        """Without gradients the losses of different layers cannot be compared."""
        return self.method.global_price and self.calibration != "none" and not self.recipe.ranks

    @property
    def narrows(self) -> bool:
        """It takes a price to choose a width, and drift correction to make up for the neurons that are left out."""
        return self.chooses_grid and self.method.narrow and self.global_price and self.method.correct_drift
