"""Numbers as people read them: a share in percent, and a difference of shares in points."""

from collections.abc import Sequence
from dataclasses import dataclass

from tellback.utils.stats.intervals import Difference, Estimate


@dataclass(frozen=True)
class Units:
    is_share: bool

    def number(self, value: float | None, sign: str = "") -> str:
        if value is None:
            return "undefined"
        return f"{100 * value:{sign}z.1f}" if self.is_share else f"{value:{sign}z.3f}"

    def with_error(self, estimate: Estimate) -> str:
        error = "" if estimate.stderr is None else f" ± {self.number(estimate.stderr)}"
        return self.number(estimate.value) + error

    def score(self, value: float | None) -> str:
        return self.number(value) + "%" * (self.is_share and value is not None)

    def points(self, value: float | None) -> str:
        return self.number(value) + " points" * self.is_share

    def span(self, bounds: Sequence[float] | None, sign: str = "") -> str:
        return " to ".join(self.number(end, sign) for end in bounds) if bounds else "undefined"

    def evidence(self, difference: Difference) -> str:
        return f"95% interval {self.span(difference.ci95, '+')}, {p_text(difference.p)}"

    def doubt(self, difference: Difference, noun: str) -> str:
        """What a difference that is not clear still leaves open."""
        count = f"{difference.clusters:,} {noun}"
        if difference.is_too_small:
            return f"With {count}, the set is too small to show any difference."
        if difference.detectable is None:
            return ""
        return (
            f"With {count}, a difference under {self.points(difference.detectable)} could well be "
            "missed."
        )


def p_text(p: float | None) -> str:
    if p is None:
        return "p is undefined"
    if p < 0.001:
        return "p < 0.001"
    return f"p = {min(p, 0.0499):.3g}" if p < 0.05 else f"p = {p:.3g}"
