"""The rule of a race: which checkpoints stop after each round."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tellback.analysis.columns import Ranking
from tellback.results.observed import Observed
from tellback.utils.stats.intervals import TRUSTED_CLUSTERS

_HALVINGS = 4


def round_sizes(total: int) -> list[int]:
    """From a sixteenth to the whole, without any sample that is too small to trust."""
    shares = (math.ceil(total / 2**halvings) for halvings in range(_HALVINGS, 0, -1))
    return [*(size for size in shares if size >= TRUSTED_CLUSTERS), total]


@dataclass
class Contest:
    """A race on one set. Every test is corrected for all the pairs in all the rounds, which are
    fixed beforehand, so the chance that it ever stops a checkpoint wrongly is at most 5%."""

    entrants: Sequence[str]
    sizes: Sequence[int]
    reached: dict[str, int] = field(default_factory=dict)  # the size of each one's last round
    # For each task on this set, the leader that each checkpoint was clearly behind.
    _behind: dict[str, dict[str, str]] = field(default_factory=dict)

    @property
    def tests(self) -> int:
        return max(1, math.comb(len(self.entrants), 2)) * len(self.sizes)

    def behind(self, name: str) -> str | None:
        """It stops only once it is behind in every task."""
        leaders = [leaders.get(name) for leaders in self._behind.values()]
        return leaders[0] if leaders and all(leaders) else None

    def running(self, among: Sequence[str]) -> list[str]:
        """Those that go on to another round."""
        left = [name for name in among if name in self.entrants and not self.behind(name)]
        is_over = self.sizes[-1] in self.reached.values() or (self.reached and len(left) < 2)
        return [] if is_over else left

    @property
    def next_round(self) -> int:
        return sum(size <= max(self.reached.values(), default=0) for size in self.sizes)

    def judge(self, observed: Mapping[str, Mapping[str, Observed]]) -> None:
        """Takes the next round's headlines, by task and then by checkpoint."""
        size = self.sizes[self.next_round]
        for task, by_name in observed.items():
            behind = self._behind.setdefault(task, {})
            self.reached |= dict.fromkeys(by_name, size)
            contenders = {name: own for name, own in by_name.items() if name not in behind}
            ranking = Ranking(contenders, least_tests=self.tests)
            for name in ranking.beaten:
                behind[name] = ranking.ranked[0]
