"""Guards for the stock `lm_eval`, which read the harness's state from the call stack.

The harness hands a task neither its model nor its group, yet both can make a score wrong. Contract
tests pin the names read here. Under a harness that changes them, tasks warn and go on.
"""

import inspect
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from lm_eval.api.model import CachingLM

from tellback.models import stock
from tellback.models.backends.registry import backend_of_model
from tellback.models.defaults import read_loaded_defaults
from tellback.models.dialogue import Dialogue, find_chat_template
from tellback.models.generation import Decoding
from tellback.models.prompt import Request
from tellback.models.reply import Reply
from tellback.models.settings import RequestSettings, get_thinking_arguments
from tellback.models.video import VideoInput, VideoMode
from tellback.utils.errors import InputError, join_few
from tellback.utils.reasoning import opens_reasoning


def _find_call_frames(module: str, function: str) -> Iterator[Mapping[str, Any]]:
    """Yields the local variables of each active call of this function, the innermost first."""
    frame = inspect.currentframe()
    while frame is not None:
        if (frame.f_globals.get("__name__"), frame.f_code.co_name) == (module, function):
            yield frame.f_locals
        frame = frame.f_back


@dataclass(frozen=True)
class LoadContext:
    """What the harness knows while it builds a task."""

    metadata: list[Mapping[str, Any]]  # of the task's groups and its entry in them, outermost first
    names: set[str]  # of the tasks under --include_path, and of their folders


def find_load_context() -> LoadContext:
    """Returns the group metadata and task names of the harness's task loading in progress."""
    context = LoadContext([], set())
    for call in reversed(list(_find_call_frames("lm_eval.tasks._factory", "build"))):
        config = getattr(call.get("entry"), "cfg", None) or {}
        for layer in (config if "group" in config else {}, call.get("overrides") or {}):
            context.metadata.append(layer.get("metadata") or {})
        for name, entry in call.get("registry", {}).items():
            if "documents" in (getattr(entry, "cfg", None) or {}):
                context.names.update([name, entry.yaml_path.parent.name])
    return context


def find_pending_results(task: object) -> dict[str, Any] | None:
    """Returns the harness's mutable results for this task if it is recording them now, or None. The
    harness has no hook through which a task could leave a key out of its results."""
    call = next(_find_call_frames("lm_eval.evaluator_utils", "_collect_results"), {})
    return call.get("agg_metrics") if call.get("task") is task else None


@dataclass(frozen=True)
class EvaluateCall:
    """The arguments of the harness's `evaluate` call in progress."""

    lm: Any
    tasks: Mapping[str, Any] = field(default_factory=dict)
    caches_replies: bool = False
    limit: float | None = None  # as it was typed, before the harness makes a share a count

    def check(self, *, templated: bool, shows_images: bool) -> None:
        """Raises an InputError if this call's mix of tasks, or its backend, would lose inputs."""
        generating = {n: t for n, t in self.tasks.items() if t.OUTPUT_TYPE == "generate_until"}
        with_images = [name for name, t in generating.items() if getattr(t, "MULTIMODAL", False)]
        if text_only := [name for name in generating if with_images and name not in with_images]:
            raise InputError(
                f"Image tasks ({join_few(with_images)}) and text tasks ({join_few(text_only)}) "
                "cannot share one call: the backend would drop the images. Run them separately."
            )
        stock.check_call(self.lm, templated=templated, shows_images=shows_images)

    def choose_video_mode(self, requested: VideoInput) -> VideoMode:
        """Returns the mode in which this call's backend can receive a clip."""
        return stock.choose_video_mode(self.lm, requested)

    def list_warnings(self) -> list[str]:
        """Returns warnings about unchecked images, `--use_cache`, API keys and temperature."""
        warnings = []
        if not self.tasks:
            warnings.append(
                "tellback cannot see the model and the other tasks under this version of lm-eval, "
                "so it cannot check that every image arrives. `tellback run` checks this itself."
            )
        if self.caches_replies:
            warnings.append(
                "--use_cache does not record which model gave a reply: a cache file filled by "
                "another checkpoint returns that one's answers. `tellback run` resumes safely."
            )
        return warnings + stock.list_warnings(self.lm)


def find_evaluate_call(chat_template: object) -> EvaluateCall:
    """Returns the harness's `evaluate` call on the stack. If there is none, the model is taken from
    `chat_template`, which is one of its bound methods."""
    call = next(_find_call_frames("lm_eval.evaluator", "evaluate"), {})
    lm = call.get("lm") or getattr(chat_template, "__self__", None)
    cached = isinstance(lm, CachingLM)
    model = vars(lm)["lm"] if cached else lm
    return EvaluateCall(model, call.get("eval_tasks", {}), cached, call.get("limit_arg"))


class StockModel:
    """Prepares the requests that the stock harness sends to a model, and parses their replies."""

    def __init__(
        self,
        lm: Any,
        requested: Decoding,
        harness_settings: Mapping[str, Any],  # the keywords of a task's `build_all_requests`
        *,
        is_reader: bool,
        shows_images: bool,
    ) -> None:
        """Resolves the decoding, chat template and reasoning budget for a harness model."""
        backend, templated = backend_of_model(lm), bool(harness_settings.get("apply_chat_template"))
        # With data_parallel_size, the harness's vLLM has no engine to ask.
        checkpoint = read_loaded_defaults(lm) if hasattr(lm, "model") else None
        settings = RequestSettings.resolve(
            requested,
            get_thinking_arguments(lm),
            checkpoint,
            is_reader=is_reader,
            templated=templated,
            shows_images=shows_images,
        )
        template = harness_settings.get("chat_template") if templated else None
        if templated and checkpoint and checkpoint.chat.has_template:
            template = find_chat_template(lm, settings.template_args)
        self._dialogue = Dialogue(
            lm, settings, template, lm.tokenizer if backend.is_local else None
        )
        self._hides_failures = backend.is_server

        # A task cannot ask again, so only a model that is known to reason gets the budget.
        has_marker = settings.end_marker is not None
        thinking_signs = [
            settings.thinking,
            requested.max_think_toks,
            settings.prompt_opens_reasoning,
        ]
        self._thinks = any(thinking_signs) or (has_marker and settings.thinking is None)
        self._is_stripped = has_marker and stock.strips_reasoning(lm, shows_images=shows_images)
        self.warnings = self._check_markers(
            stock.list_lost_markers(lm, settings.end_marker, shows_images=shows_images)
        )
        # What the harness is given, and what the results record.
        self.decoding = stock.choose_decoding(lm, settings, checkpoint) if checkpoint else requested
        self.recorded = settings.decoding.as_kwargs()
        if self._thinks:
            self.decoding = self._dialogue.add_thinking_budget(self.decoding)
            self.recorded["max_think_toks"] = self.decoding.max_think_toks

    def _check_markers(self, dropped: list[str]) -> list[str]:
        """Returns a warning if lm_eval drops the model's reasoning markers, without which reasoning
        looks like an answer. Raises an InputError instead if the model is known to reason."""
        if not dropped or self._dialogue.settings.thinking is False:
            return []
        problem = (
            f"This model marks reasoning with special tokens ({join_few(dropped)}), which lm_eval "
            "drops, so its reasoning would be read as its answer. Use `tellback run`."
        )
        if self._thinks:
            raise InputError(problem)
        return [problem]

    def build_context(self, request: Request) -> Any:
        """Returns a request's prompt in the form that the harness's backend takes."""
        return self._dialogue.render_prompt(request)

    def check_lengths(self, contexts: Iterable[tuple[str, Any]]) -> None:
        """Raises an InputError if the harness would truncate any of these (id, context) pairs."""
        self._dialogue.check_lengths(contexts, self.decoding)

    def release(self) -> None:
        """Releases the model. Replies can still be parsed afterwards."""
        self._dialogue.release()

    def parse_reply(self, text: str, context: Any) -> Reply:
        """Parses generated text into a `Reply`. The harness returns only text, so a cut-off reply
        is detected by tokenizing it again."""
        if self._hides_failures and not text:
            return Reply("", is_missing=True)
        cut_off = len(self._dialogue.tokenize(text)) >= self.decoding.max_gen_toks
        opened = (cut_off and self._thinks) if self._is_stripped else opens_reasoning(context)
        reply = self._dialogue.parse_reply(
            Reply(text, cut_off), opened=opened, had_budget=self._thinks
        )
        return reply.with_changes(repeats=True) if reply.is_one_token_repeated else reply

    @property
    def remedy_decoding(self) -> Decoding:
        """The generation settings from which advice on raising token limits is computed."""
        decoding = self._dialogue.settings.decoding
        # The advice is to double the budget, and a model that got none should try the whole first.
        return (
            decoding
            if self._thinks
            else decoding.with_changes(max_think_toks=decoding.thinking_budget // 2)
        )
