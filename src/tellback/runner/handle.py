"""The handle through which a command uses a model, whether or not the model is loaded."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from more_itertools import last

from tellback.models.backends.registry import backend_of
from tellback.models.backends.vllm_sharing import get_engine_key
from tellback.models.checks import resolve_settings
from tellback.models.keys import build_reply_keys
from tellback.models.prompt import Request
from tellback.models.reply import Failure
from tellback.models.settings import RequestSettings
from tellback.models.spec import ModelSpec
from tellback.results import kinds
from tellback.results.notes import Note
from tellback.runner.agenda import Agenda
from tellback.runner.progress import Progress, Work
from tellback.runner.saved_requests import SavedResults
from tellback.stage import Stage
from tellback.utils.errors import RunError, TellbackError
from tellback.utils.files import digest
from tellback.utils.secrets import redact
from tellback.workers import gpus
from tellback.workers.in_process import InProcessWorker
from tellback.workers.job import Job, Worker
from tellback.workers.local import LocalWorker


@dataclass
class ModelHandle:
    """A model, and the worker that loads it when it is first needed."""

    spec: ModelSpec
    worker: Worker
    seed: int = 1234
    progress: Progress | None = field(default_factory=Progress)
    checkpoint: str | None = None  # its name in a sweep
    agenda: Agenda = field(default_factory=Agenda)
    before_first_request: Callable[[], None] | None = (
        None  # a check to run before its first request
    )
    saved_results: SavedResults | None = (
        None  # the earlier results that new ones will be compared with
    )
    _settings: dict[str, RequestSettings] = field(default_factory=dict)

    @property
    def notes(self) -> list[Note]:
        """The warning that the server could not be checked against the cache, if that applies."""
        why = self.spec.server.unchecked_reason
        return [] if why is None else [kinds.UNCHECKED_SERVER(model=self.spec.name, why=why)]

    @property
    def may_have_changed(self) -> bool:
        """Whether the model is on a server, which can get other weights under the same name."""
        is_served = not self.spec.in_memory and backend_of(self.spec).is_server
        return is_served and self.spec.args.get("check_server") is not False

    def announce_stage(self, stage: Stage) -> None:
        """Tells the progress display and the agenda that this model will answer the stage."""
        if self.progress:
            self.progress.request_counts.setdefault(self.describe_work(stage), stage.request_count)
        self.agenda.add(self.spec, stage)

    def compute_keys(self, stage: Stage, requests: Sequence[Request]) -> list[str]:
        """Returns the key under which the cache keeps this model's reply to each request."""
        return build_reply_keys(self.spec, self.get_settings(stage), self.seed, requests)

    def describe_work(self, stage: Stage) -> Work:
        """Returns the key under which progress and time estimates track this model's stage."""
        engine = get_engine_key(self.spec)
        return Work(self.checkpoint, stage.cache_name, self.spec.identity, engine, stage.title)

    def get_settings(self, stage: Stage) -> RequestSettings:
        """Returns this model's settings for a stage's requests, and raises if they are invalid."""
        decoding, images = stage.decoding, stage.task.shows_images
        key = digest([decoding.as_kwargs(), decoding.thinking_budget, decoding.defaults, images])
        if key not in self._settings:
            with wrap_model_errors("Its chat template", self.spec):
                self._settings[key] = resolve_settings(self.spec, decoding, shows_images=images)
        return self._settings[key]


def probe_reader(reader: ModelHandle, stage: Stage) -> None:
    """Raises early if a reader's settings or GPUs are invalid, or its server fails one request."""
    spec, settings = reader.spec, reader.get_settings(stage)
    if isinstance(reader.worker, LocalWorker):
        gpus.assign_to_processes(spec)
    if not (backend_of(spec).is_server and stage.docs):
        return
    job = Job(spec, {"probe": stage.task.build_requests(stage.docs[0])[0]}, settings, reader.seed)
    with wrap_model_errors(f"The probe of the {spec.role}", spec):
        answer = last(InProcessWorker().answer(job))["probe"]
    # A dropped connection is tolerated, because the server may still be starting.
    if isinstance(answer, Failure) and (answer.status or answer.is_empty):
        raise RunError(
            f"The {spec.role} {spec.name} fails a trial question ({answer.reason}), so nothing was "
            "captioned. Check its base_url, its model, its key and the account's credit."
        )


@contextmanager
def wrap_model_errors(step: str, spec: ModelSpec) -> Iterator[None]:
    """Turns a library's exception into a `RunError` that names the step and the model."""
    try:
        yield
    except (TellbackError, OSError):
        raise
    except Exception as error:
        raise RunError(
            f"{step}: {spec.name} failed ({type(error).__name__}: {redact(str(error))}). The "
            "replies so far are kept; run the same command again to go on."
        ) from error
