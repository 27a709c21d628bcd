"""The progress display, and estimates of a command's remaining time."""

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
    stage: str  # the name of its cache file
    model: str  # the identity of the model that answers it
    engine: str  # that model's engine key
    label: str = ""  # tells a control from the stage whose cache file it shares


def estimate_seconds(work: Mapping[Work, int], paces: Mapping[str, Pace]) -> tuple[float, bool]:
    """Estimates the seconds for these numbers of requests, including the loading of models. Also
    returns whether the estimate is complete, which needs a measured pace for every stage."""
    pending = [part for part, requests in work.items() if requests]
    known = {part: paces[part.stage] for part in pending if paces.get(part.stage, Pace()).requests}
    generating = sum(work[part] * pace.seconds / pace.requests for part, pace in known.items())
    return generating + sum(estimate_loading(known).values()), len(known) == len(pending)


def estimate_loading(paces: Mapping[Work, Pace]) -> dict[Work, float]:
    """Returns each stage's seconds of loading. A model is loaded for its first stage, and an engine
    is started for its first model."""
    seconds, started_engines = dict.fromkeys(paces, 0.0), set[str]()
    for stages in map_reduce(paces, lambda part: part.model).values():
        first = stages[0]
        load = max(paces[part].load_seconds for part in stages)
        reload = max(paces[part].reload_seconds for part in stages)
        seconds[first] = reload if reload and first.engine in started_engines else load
        started_engines.add(first.engine)
    return seconds


def format_duration(seconds: float) -> str:
    minutes = round(seconds / 60)
    if minutes < 2:
        return f"{max(1, round(seconds))} s"
    return f"{minutes // 60} h {minutes % 60} min" if minutes >= 60 else f"{minutes} min"


@dataclass
class Progress:
    """Shows progress as a bar on a terminal, and otherwise as a line about once a minute."""

    checkpoints: Sequence[str] = ()
    heading: str = ""
    may_end_early: bool = False
    request_counts: dict[Work, int] = field(
        default_factory=dict
    )  # the whole command's numbers of requests
    paces: dict[str, Pace] = field(default_factory=dict)  # the latest of each stage
    _answered: dict[Work, int] = field(default_factory=dict)
    _next_line_at: float = 0.0

    @contextmanager
    def track_job(
        self, part: Work, pace: Pace, total: int, left: int
    ) -> Iterator[Callable[[int], None]]:
        """Shows a job's progress. Yields a function to call with each batch's size, after the
        batch has been added to `pace`."""
        done, title = total - left, self._format_title(part)
        bar: tqdm[Never] | None = None

        def format_time_left() -> str:
            requests_left = max(total, self.request_counts.get(part, 0)) - done
            return self._format_time_left(part, requests_left, is_loaded=bar is not None)

        def advance(count: int) -> None:
            """Counts a batch of replies, and updates the progress bar and the time estimate."""
            nonlocal done, bar
            if pace.requests:
                earlier = {part.stage: self.paces.get(part.stage, pace)}
                self.paces = self.paces | merge_paces([earlier, {part.stage: pace}])
            if bar is None:  # opened late, because loading a model draws its own bars
                bar = stack.enter_context(_open_bar(title, total, done))
            done += count
            if not bar.disable:
                bar.set_postfix_str(format_time_left(), refresh=False)
                bar.update(count)

        def format_line() -> str:
            """Returns the log line with the replies so far and the time left."""
            parts = [f"{title}: {done:,} of {total:,} replies", format_time_left()]
            return ", ".join(filter(None, parts))

        with ExitStack() as stack:
            if not sys.stderr.isatty():
                stack.enter_context(self._print_periodically(format_line))
            yield advance

    def mark_answered(self, part: Work, requests: int) -> None:
        """Records that this many of a stage's requests have been answered."""
        self._answered[part] = max(requests, self._answered.get(part, 0))

    def _format_title(self, part: Work) -> str:
        """Returns a progress line's title: any race round, the checkpoint and the stage."""
        name = part.checkpoint
        if name in self.checkpoints:
            name = f"{name} ({self.checkpoints.index(name) + 1} of {len(self.checkpoints)})"
        parts = [self.heading, name, part.label or part.stage]
        return replace_control_codes(", ".join(filter(None, parts)))

    def _format_time_left(self, current: Work, requests_left: int, is_loaded: bool) -> str:
        """Returns the whole command's remaining time in words, or "" if there is no estimate."""
        work = {
            part: max(0, n - self._answered.get(part, 0)) for part, n in self.request_counts.items()
        }
        seconds, is_complete = estimate_seconds(work | {current: requests_left}, self.paces)
        if is_loaded and requests_left and current.stage in self.paces:
            seconds -= self.paces[current.stage].load_seconds
        if seconds <= 0 or (self.may_end_early and not is_complete):
            return ""
        if self.may_end_early:
            return f"at most {format_duration(seconds)} left in all"
        return f"{'about' if is_complete else 'at least'} {format_duration(seconds)} left in all"

    @contextmanager
    def _print_periodically(self, format_line: Callable[[], str]) -> Iterator[None]:
        """Prints a line each minute from a thread, since loading or one batch may take longer."""
        has_ended = threading.Event()

        def print_if_due() -> None:
            if time.monotonic() >= self._next_line_at:
                self._next_line_at = time.monotonic() + SECONDS_BETWEEN_LINES
                print(prefix_lines_with_time(format_line()), file=sys.stderr, flush=True)

        def print_until_ended() -> None:
            while not has_ended.wait(self._next_line_at - time.monotonic()):
                print_if_due()

        print_if_due()
        printer = threading.Thread(target=print_until_ended, daemon=True)
        printer.start()
        try:
            yield
        finally:
            has_ended.set()
            printer.join()


def _open_bar(title: str, total: int, done: int) -> "tqdm[Never]":
    """Opens a tqdm progress bar, which is disabled if stderr is not a terminal."""
    layout = "{desc}: {n:,} of {total:,} |{bar}|{postfix}"
    return tqdm(
        desc=title, total=total, initial=done, bar_format=layout, disable=None, dynamic_ncols=True
    )
