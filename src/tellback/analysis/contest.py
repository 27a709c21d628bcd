"""The stopping rule of a race: which checkpoints are eliminated after each round."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tellback.analysis.ranking import Ranking
from tellback.results.observed import Observed
from tellback.results.record import Defeat
from tellback.utils.stats.intervals import MIN_TRUSTED_CLUSTERS

_HALVINGS = 4


def compute_round_sizes(total: int) -> list[int]:
    """Returns the sample size of each round, doubling from a sixteenth of `total` to all of it.
    Sizes too small for a reliable test are skipped."""
    sizes = (math.ceil(total / 2**halvings) for halvings in range(_HALVINGS, 0, -1))
    return [*(size for size in sizes if size >= MIN_TRUSTED_CLUSTERS), total]


@dataclass
class Contest:
    """The state of a race on one data set. Every test is corrected for all pairs in all rounds,
    which are fixed beforehand, so the chance of any wrong elimination is at most 5%."""

    entrants: Sequence[str]
    sizes: Sequence[int]
    reached: dict[str, int] = field(default_factory=dict)  # the size of each one's last round
    # For each task on this set, the defeat of each checkpoint that was clearly behind.
    _behind: dict[str, dict[str, Defeat]] = field(default_factory=dict)

    @property
    def tests(self) -> int:
        """The number of significance tests to correct for: every pair in every round."""
        return max(1, math.comb(len(self.entrants), 2)) * len(self.sizes)

    def get_defeats(self, name: str) -> dict[str, Defeat]:
        """Returns the defeats that eliminated a checkpoint, by task. A checkpoint is eliminated
        only once it has lost every task, so the result is empty until then."""
        if all(name in defeats for defeats in self._behind.values()):
            return {task: defeats[name] for task, defeats in self._behind.items()}
        return {}

    def list_remaining(self, among: Sequence[str]) -> list[str]:
        """Returns those of these checkpoints that go on to another round."""
        remaining = [name for name in among if name in self.entrants and not self.get_defeats(name)]
        is_over = self.sizes[-1] in self.reached.values() or (self.reached and len(remaining) < 2)
        return [] if is_over else remaining

    @property
    def next_round(self) -> int:
        """The zero-based index of the next elimination round."""
        return sum(size <= max(self.reached.values(), default=0) for size in self.sizes)

    def record_round(self, observed: Mapping[str, Mapping[str, Observed]]) -> None:
        """Records one round's headline scores, keyed by task and then by checkpoint, and eliminates
        the checkpoints that are significantly behind the leader."""
        size = self.sizes[self.next_round]
        for task, by_name in observed.items():
            behind = self._behind.setdefault(task, {})
            self.reached |= dict.fromkeys(by_name, size)
            contenders = {name: scores for name, scores in by_name.items() if name not in behind}
            ranking = Ranking(contenders, min_tests=self.tests)
            for name in ranking.beaten:
                leader = ranking.ranked[0]
                gap = contenders[name].compute_difference(contenders[leader], ranking.tests)
                behind[name] = Defeat(leader=leader, size=size, difference=gap.value, ci95=gap.ci95)
