"""Ask a model only for the replies that a run folder does not hold yet."""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from tqdm import tqdm

from tellback.models.loading import check_server
from tellback.models.spec import ModelSpec
from tellback.runner.cache import ReplyStore
from tellback.runs.folder import RunFolder
from tellback.utils.errors import RunError, TellbackError, first_few
from tellback.utils.files import digest
from tellback.workers.local import Ask, Job, LocalWorker, Worker

logger = logging.getLogger(__name__)


@dataclass
class Spending:
    """What one stage took."""

    requests: int = 0
    sent: int = 0  # the rest were stored already
    cut_off: list[str] = field(default_factory=list)
    prompt_tokens: int | None = None
    reply_tokens: int | None = None
    seconds: float = 0.0
    paths: list[str] = field(default_factory=list)


class Asker:
    def __init__(self, folder: RunFolder, worker: Worker, seed: int) -> None:
        self.folder, self.seed = folder, seed
        self._worker = worker
        self.spent: dict[str, Spending] = {}
        self._to_probe: ModelSpec | None = None

    def probe_before_spending(self, later: ModelSpec) -> None:
        """If another model is about to be asked anything, first see that `later`'s server works."""
        self._to_probe = later

    def ask(
        self, stage: str, spec: ModelSpec, asks: Sequence[Ask], settings: dict[str, Any]
    ) -> list[str]:
        """One reply for each ask. If any fails, the others are stored and `RunError` is raised."""
        common = digest([spec.identity, settings, self.seed if settings["do_sample"] else None])
        keys = [
            digest([common, ask.id, vars(ask.prompt), [i.source.digest() for i in ask.images]])
            for ask in asks
        ]
        spent = self.spent[stage] = Spending(requests=len(asks))
        with self.folder.replies(stage) as store:
            pending = {key: ask for key, ask in zip(keys, asks, strict=True) if key not in store}
            if pending:
                self._generate(stage, Job(spec, pending, settings, self.seed), store)
            elif asks:
                logger.info("%s: all %d replies are stored already", stage, len(asks))
            replies = [store[key] for key in keys]
        spent.cut_off = list(dict.fromkeys(reply.id for reply in replies if reply.cut_off))
        spent.paths = sorted({reply.path for reply in replies})
        if counts := [reply.tokens for reply in replies if reply.tokens]:
            spent.prompt_tokens, spent.reply_tokens = map(sum, zip(*counts, strict=True))
        return [reply.text for reply in replies]

    def _generate(self, stage: str, job: Job, store: ReplyStore) -> None:
        later, self._to_probe = self._to_probe, None
        if later is not None and later is not job.spec:
            check_server(later)
        spent, failures = self.spent[stage], []
        try:
            arriving = self._worker.answer(job)
            first, started = next(arriving), time.perf_counter()  # by now a model has loaded
            done = spent.requests - len(job.asks)
            with tqdm(total=spent.requests, initial=done, desc=stage, unit="reply") as bar:
                for answers in chain([first], arriving):
                    store.add(answers.replies)
                    failures += answers.failures
                    bar.update(len(answers.replies) + len(answers.failures))
        except (TellbackError, OSError):
            raise
        except Exception as error:
            raise RunError(
                f"{stage}: {job.spec.name} failed ({type(error).__name__}: {error}). The replies "
                "so far are kept; run the same command again to go on."
            ) from error
        spent.sent, spent.seconds = len(job.asks), time.perf_counter() - started
        if failures:
            raise RunError(
                f"{stage} is incomplete and has no score: {len(failures)} of {spent.requests} "
                f"requests failed: {first_few(name for name, _ in failures)} ({failures[0][1]}). "
                "The other replies are kept; the same command sends only these again."
            )


@contextmanager
def asking_in(path: Path | None, seed: int = 1234, worker: Worker | None = None) -> Iterator[Asker]:
    """Hold a folder, or a temporary one, and release any model at the end."""
    with ExitStack() as stack:
        path = path or Path(stack.enter_context(TemporaryDirectory()))
        worker = worker or LocalWorker()
        asker = Asker(stack.enter_context(RunFolder.locked(path)), worker, seed)
        stack.callback(worker.release)
        try:
            yield asker
        except OSError as error:
            raise RunError(
                f"Could not go on in {path}: {error}. The replies so far are kept; put this right "
                "and run the same command again."
            ) from error
