"""What the user asks of a recovery."""

from dataclasses import dataclass

from blrinfer.errors import BlrinferError


@dataclass(frozen=True)
class Recovery:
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

    def __post_init__(self) -> None:
        least = {"steps": 1, "batch_size": 1, "samples": 1 if self.text == "self" else 0, "seed": 0}
        for name, bound in least.items():
            if (value := getattr(self, name)) is not None and value < bound:
                raise BlrinferError(f"--{name.replace('_', '-')} must be at least {bound}, and {value} was given")
        if self.seed >= 2**63:
            raise BlrinferError(f"--seed must be under 2**63, and {self.seed} was given")
        if not 0 < self.rate < float("inf"):
            raise BlrinferError(f"--rate must be above 0, and {self.rate:g} was given")
