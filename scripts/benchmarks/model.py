"""How a workload is described: the trials to run, the figures to show, and their targets."""

from dataclasses import dataclass
from typing import Any

Figures = dict[str, float]
Samples = dict[str, list[Figures]]  # By the trial's label.

OURS = "slurmfun"


class Trial:
    """A function of this package that returns figures, and its keywords."""

    def __init__(self, function: str, **keywords: Any) -> None:
        self.function, self.keywords = function, keywords

    @property
    def is_peer(self) -> bool:
        return self.keywords.get("contender", OURS) != OURS or self.function == "remote.scp"


@dataclass(frozen=True)
class Target:
    """Our figure may be at most `plus`, and `times` that of the trial labelled `of`."""

    wording: str
    plus: float = 0
    times: float = 1
    of: str | None = None


@dataclass(frozen=True)
class Row:
    figure: str
    caption: str
    unit: str
    targets: tuple[Target, ...] = ()


@dataclass(frozen=True)
class Workload:
    title: str
    trials: dict[str, Trial]  # Ours is labelled OURS; the others are what it is compared with.
    rows: list[Row]
    repeats: int = 3
    # Slurm starts jobs once a second, so the times of a short workload fall into clumps, between which a median jumps.
    uses_means: bool = False
