"""What Stretto means to reach, and whether it did."""

from collections.abc import Sequence
from dataclasses import dataclass

from markdown import table


@dataclass(frozen=True)
class Target:
    title: str
    measured: float
    least: float | None = None
    most: float | None = None
    unit: str = "x"

    def cells(self) -> list[str]:
        if self.least is not None:
            bound, met = f"at least {self.least:g}", self.measured >= self.least
        else:
            assert self.most is not None
            bound, met = f"at most {self.most:g}", self.measured <= self.most
        digits = 0 if isinstance(self.measured, int) else 2 if self.unit == "x" else 3
        measured = f"{self.measured:.{digits}f}{self.unit}"
        return [self.title, bound + self.unit, measured, "met" if met else "**not met**"]


def show_targets(targets: Sequence[Target]) -> None:
    table("Targets", ["Measure", "Target", "Measured", ""], [each.cells() for each in targets])
