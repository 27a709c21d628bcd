"""Ask a model only for the replies that a run folder does not hold yet."""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from tqdm import tqdm

from tellback.models.engine import Engine, Reply, Request
from tellback.models.loading import ModelSlot, chat_template_of, check_server
from tellback.models.spec import ModelSpec
from tellback.runs.folder import RunFolder
from tellback.runs.replies import ReplyStore, StoredReply
from tellback.utils import limits, prompts
from tellback.utils.errors import RunError, TellbackError, first_few
from tellback.utils.files import digest
from tellback.utils.media import LazyImage
from tellback.utils.text import well_formed

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Ask:
    id: str
    group: str
    prompt: prompts.Prompt
    images: Sequence[LazyImage] = ()


@dataclass
class Spending:
    """What one stage took."""

    requests: int = 0
    sent: int = 0  # the rest were stored already
    cut_off: list[str] = field(default_factory=list)
    prompt_tokens: int | None = None
    reply_tokens: int | None = None
    seconds: float = 0.0
    path: str | None = None
    chat_template: bool | None = None


class Asker:
    def __init__(self, folder: RunFolder, seed: int = 1234) -> None:
        self.folder, self.seed = folder, seed
        self.slot = ModelSlot()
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
                self._generate(stage, spec, pending, settings, store)
            elif asks:
                logger.info("%s: all %d replies are stored already", stage, len(asks))
            replies = [store[key] for key in keys]
        spent.cut_off = list(dict.fromkeys(reply.id for reply in replies if reply.cut_off))
        if counts := [reply.tokens for reply in replies if reply.tokens]:
            spent.prompt_tokens, spent.reply_tokens = map(sum, zip(*counts, strict=True))
        return [reply.text for reply in replies]

    def _generate(
        self,
        stage: str,
        spec: ModelSpec,
        pending: dict[str, Ask],
        settings: dict[str, Any],
        store: ReplyStore,
    ) -> None:
        later, self._to_probe = self._to_probe, None
        if later is not None and later is not spec:
            check_server(later)
        spent = self.spent[stage]
        engine = self.slot.engine(spec, shows_images=any(ask.images for ask in pending.values()))
        requests = _rendered(engine, spec, pending, settings)
        failed: list[Reply] = []
        started = time.perf_counter()
        done = spent.requests - len(pending)
        with tqdm(total=spent.requests, initial=done, desc=stage, unit="reply") as bar:
            try:
                for batch in engine.generate(requests, settings, self.seed):
                    checked = [_within_limit(reply) for reply in batch]
                    store.add([_stored(reply) for reply in checked if reply.text is not None])
                    failed += [reply for reply in checked if reply.text is None]
                    bar.update(len(batch))
            except (TellbackError, OSError):
                raise
            except Exception as error:
                raise RunError(
                    f"{stage}: {spec.name} failed ({type(error).__name__}: {error}). The replies "
                    "so far are kept; run the same command again to go on."
                ) from error
        spent.sent, spent.seconds = len(pending), time.perf_counter() - started
        spent.path, spent.chat_template = engine.path, bool(chat_template_of(spec, engine.lm))
        if failed:
            raise RunError(
                f"{stage} is incomplete and has no score: {len(failed)} of {spent.requests} "
                f"requests failed: {first_few(r.request.id for r in failed)} ({failed[0].failure})."
                " The other replies are kept; the same command sends only these again."
            )


@contextmanager
def asking_in(path: Path | None, seed: int = 1234) -> Iterator[Asker]:
    """Hold a folder, or a temporary one, and release any model at the end."""
    with ExitStack() as stack:
        path = path or Path(stack.enter_context(TemporaryDirectory()))
        asker = Asker(stack.enter_context(RunFolder.locked(path)), seed)
        stack.callback(asker.slot.release)
        try:
            yield asker
        except OSError as error:
            raise RunError(
                f"Could not go on in {path}: {error}. The replies so far are kept; put this right "
                "and run the same command again."
            ) from error


def _rendered(
    engine: Engine, spec: ModelSpec, pending: dict[str, Ask], settings: dict[str, Any]
) -> list[Request]:
    template = chat_template_of(spec, engine.lm)
    prompts.check_image_count(engine.lm, max(len(ask.images) for ask in pending.values()))
    requests = [
        Request(key, ask.id, ask.group, prompts.render(ask.prompt, engine.lm, template), ask.images)
        for key, ask in pending.items()
    ]
    contexts = ((request.id, request.context) for request in requests)
    prompts.check_lengths(engine.lm, contexts, settings["max_gen_toks"])
    return requests


def _within_limit(reply: Reply) -> Reply:
    if len(reply.text or "") <= limits.REPLY_CHARACTERS:
        return reply
    return Reply(reply.request, failure=f"more than {limits.REPLY_CHARACTERS:,} characters")


def _stored(reply: Reply) -> StoredReply:
    text = well_formed(reply.text or "")
    return StoredReply(reply.request.key, reply.request.id, text, reply.cut_off, reply.tokens)
