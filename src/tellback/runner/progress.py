"""What a command is doing, and how long all of it will still take."""

import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple, Never

from more_itertools import map_reduce
from tqdm import tqdm

from tellback.runner.cache import Pace, merge_paces
from tellback.utils.logs import prefix_lines_with_time, replace_control_codes

SECONDS_BETWEEN_LINES = 60.0


class Work(NamedTuple):
    """One stage of one checkpoint."""

    checkpoint: str | None
    stage: str  # the name of its file of replies
    model: str  # the identity of the model that answers it
    engine: str  # that model's engine key
    label: str = ""  # a control may share its stage's file


def estimate_seconds(work: Mapping[Work, int], paces: Mapping[str, Pace]) -> tuple[float, bool]:
    """The seconds for these requests and for loading each model once, and whether that covers
    them all."""
    wanted = [part for part, requests in work.items() if requests]
    known = {part: paces[part.stage] for part in wanted if paces.get(part.stage, Pace()).requests}
    asking = sum(work[part] * pace.seconds / pace.requests for part, pace in known.items())
    return asking + sum(estimate_loading(known).values()), len(known) == len(wanted)


def estimate_loading(paces: Mapping[Work, Pace]) -> dict[Work, float]:
    """Returns each stage's seconds of loading. A model is loaded for its first stage, and an engine
    is started for its first model."""
    seconds, started = dict.fromkeys(paces, 0.0), set[str]()
    for stages in map_reduce(paces, lambda part: part.model).values():
        first = stages[0]
        start = max(paces[part].load_seconds for part in stages)
        reload = max(paces[part].reload_seconds for part in stages)
        seconds[first] = reload if reload and first.engine in started else start
        started.add(first.engine)
    return seconds


def format_duration(seconds: float) -> str:
    minutes = round(seconds / 60)
    if minutes < 2:
        return f"{max(1, round(seconds))} s"
    return f"{minutes // 60} h {minutes % 60} min" if minutes >= 60 else f"{minutes} min"


@dataclass
class Progress:
    """A terminal gets a bar. Anything else gets a plain line about once a minute."""

    checkpoints: Sequence[str] = ()
    heading: str = ""
    may_end_early: bool = False
    work: dict[Work, int] = field(default_factory=dict)  # the requests of the whole command
    paces: dict[str, Pace] = field(default_factory=dict)  # the latest of each stage
    _answered: dict[Work, int] = field(default_factory=dict)
    _next_line: float = 0.0

    @contextmanager
    def of(self, part: Work, pace: Pace, total: int, left: int) -> Iterator[Callable[[int], None]]:
        """Shows one job. Call what it yields with each batch's size, once `pace` has counted it."""
        done, bars = total - left, list["tqdm[Never]"]()

        def time_left() -> str:
            return self._time_left(part, max(total, self.work.get(part, 0)) - done, bool(bars))

        def advance(count: int) -> None:
            nonlocal done
            done += count
            if pace.requests:
                self.paces = merge_paces([self.paces, {part.stage: pace}])
            if not bars:  # only now, since loading draws bars of its own
                bars.append(stack.enter_context(self._bar(part, total, done - count)))
            if not bars[0].disable:
                bars[0].set_postfix_str(time_left(), refresh=False)
                bars[0].update(count)

        def line() -> str:
            parts = [f"{self._title(part)}: {done:,} of {total:,} replies", time_left()]
            return ", ".join(filter(None, parts))

        with ExitStack() as stack:
            if not sys.stderr.isatty():
                stack.enter_context(self._lines(line))
            yield advance

    def finish(self, part: Work, requests: int) -> None:
        self._answered[part] = max(requests, self._answered.get(part, 0))

    def _bar(self, part: Work, total: int, done: int) -> "tqdm[Never]":
        return tqdm(
            total=total,
            initial=done,
            desc=self._title(part),
            bar_format="{desc}: {n:,} of {total:,} |{bar}|{postfix}",
            disable=None,
            dynamic_ncols=True,
        )

    def _title(self, part: Work) -> str:
        name = part.checkpoint
        if name in self.checkpoints:
            name = f"{name} ({self.checkpoints.index(name) + 1} of {len(self.checkpoints)})"
        return replace_control_codes(
            ", ".join(filter(None, [self.heading, name, part.label or part.stage]))
        )

    def _time_left(self, current: Work, left: int, is_loaded: bool) -> str:
        work = {part: max(0, n - self._answered.get(part, 0)) for part, n in self.work.items()}
        work[current] = left
        seconds, is_whole = estimate_seconds(work, self.paces)
        if is_loaded and work[current] and current.stage in self.paces:
            seconds -= self.paces[current.stage].load_seconds
        if seconds <= 0 or (self.may_end_early and not is_whole):
            return ""
        how = "at most" if self.may_end_early else "about" if is_whole else "at least"
        return f"{how} {format_duration(seconds)} left in all"

    @contextmanager
    def _lines(self, line: Callable[[], str]) -> Iterator[None]:
        """A thread writes them, since loading or a single batch may take many minutes."""
        has_ended = threading.Event()

        def write_if_due() -> float:
            if time.monotonic() >= self._next_line:
                self._next_line = time.monotonic() + SECONDS_BETWEEN_LINES
                print(prefix_lines_with_time(line()), file=sys.stderr, flush=True)
            return self._next_line - time.monotonic()

        def keep_writing() -> None:
            while not has_ended.wait(write_if_due()):
                pass

        write_if_due()
        (writer := threading.Thread(target=keep_writing, daemon=True)).start()
        try:
            yield
        finally:
            has_ended.set()
            writer.join()
