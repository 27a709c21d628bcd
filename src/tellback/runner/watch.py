"""Stop a stage as soon as it is clear that too many of its replies are unfinished."""

from tellback.models.reply import Reply
from tellback.results.unfinished import MOST_UNFINISHED, Reason, Unfinished, reason
from tellback.stage import Stage

_LEAST_REPLIES = 24
_LEAST_CLUSTERS = 3  # one odd caption spoils all its questions, and says little about the rest
_FALSE_ALARM = 0.001


class Watch:
    def __init__(self, stage: Stage, *, for_reader: bool) -> None:
        self._stage, self._for_reader = stage, for_reader
        self._docs = {doc["id"]: doc for doc in stage.docs}
        self._seen: set[str] = set()
        self._found: dict[str, tuple[Reason, Reply]] = {}
        self._clusters: set[str] = set()
        self._new = 0

    def see(self, name: str, reply: Reply, *, is_new: bool) -> None:
        self._seen.add(name)
        self._new += is_new
        if why := reason(self._stage.task, self._docs[name], reply):
            self._found.setdefault(name, (why, reply))
            self._clusters.add(self._docs[name]["cluster"])

    def check_so_far(self) -> None:
        count, seen = len(self._found), len(self._seen)
        if self._new < _LEAST_REPLIES or count <= MOST_UNFINISHED * seen:
            return
        from scipy.stats import binom

        is_certain = count > MOST_UNFINISHED * len(self._docs)
        is_spread = len(self._clusters) >= _LEAST_CLUSTERS
        if is_certain or (is_spread and binom.sf(count - 1, seen, MOST_UNFINISHED) < _FALSE_ALARM):
            self.check()

    def check(self) -> None:
        in_order = {name: self._found[name] for name in self._docs if name in self._found}
        unfinished = Unfinished(self._stage.task, in_order, len(self._seen))
        if unfinished.bars_a_score:
            remedy = unfinished.remedy(self._stage.decoding, for_reader=self._for_reader)
            raise unfinished.error(remedy, is_early=len(self._seen) < len(self._docs))
