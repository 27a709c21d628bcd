"""Who leads in one column, and whom it is clearly ahead of."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from math import comb

from tellback.results.observed import Observed
from tellback.tasks.metrics import SHARE
from tellback.utils.stats.intervals import Difference


@dataclass(frozen=True)
class Ranking:
    observed: Mapping[str, Observed]  # by checkpoint
    siblings: int = 1  # the labels of its group, for which its tests are corrected too
    is_control: bool = False

    @property
    def higher_is_better(self) -> bool | None:
        return next(iter(self.observed.values())).metric.higher_is_better

    @property
    def is_share(self) -> bool:
        return all(own.limits == SHARE for own in self.observed.values())

    @property
    def tests(self) -> int:
        """The best is known only afterwards, so every pair counts."""
        return max(1, comb(len(self.observed), 2)) * self.siblings

    @property
    def _sign(self) -> int:
        return -1 if self.higher_is_better is False else 1

    @cached_property
    def _merit(self) -> dict[str, float]:
        values = {name: own.estimate.value for name, own in self.observed.items()}
        return {
            n: round(self._sign * value, 12) for n, value in values.items() if value is not None
        }

    @cached_property
    def ranked(self) -> list[str]:
        """Those that have a value, the best first."""
        return sorted(self._merit, key=lambda name: -self._merit[name])

    @cached_property
    def best(self) -> list[str]:
        if self.is_control or self.higher_is_better is None or len(self.ranked) < 2:
            return []
        return [name for name in self.ranked if self._merit[name] == self._merit[self.ranked[0]]]

    @cached_property
    def leads(self) -> dict[str, Difference]:
        """The first minus each of the others."""
        first, *others = self.ranked or [""]
        return {n: self.observed[first].minus(self.observed[n], self.tests) for n in others}

    @cached_property
    def tied(self) -> list[str]:
        leads = self.leads.items() if self.best else ()
        return [
            name
            for name, lead in leads
            if name not in self.best and not (lead.is_clear and self._sign * (lead.value or 0) > 0)
        ]
