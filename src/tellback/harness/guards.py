"""What a task learns of the stock `lm_eval` from its stack, and the runs that it must refuse.

The harness hands a task neither its model nor its group, yet both can make a score wrong. Contract
tests pin the names read here. Under a harness that changes them, tasks warn and go on.
"""

import inspect
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from lm_eval.api.model import CachingLM

from tellback.models.backends import backend_of
from tellback.models.video import VideoInput, VideoMode
from tellback.utils.errors import InputError, first_few


def _callers(module: str, function: str) -> Iterator[Mapping[str, Any]]:
    """The variables of each such call that is under way, from the innermost."""
    frame = inspect.currentframe()
    while frame is not None:
        if (frame.f_globals.get("__name__"), frame.f_code.co_name) == (module, function):
            yield frame.f_locals
        frame = frame.f_back


@dataclass(frozen=True)
class Loading:
    metadata: list[Mapping[str, Any]]  # of the task's groups and its entry in them, outermost first
    names: set[str]  # of the tasks under --include_path, and of their folders


def find_loading() -> Loading:
    found = Loading([], set())
    for call in reversed(list(_callers("lm_eval.tasks._factory", "build"))):
        config = getattr(call.get("entry"), "cfg", None) or {}
        for layer in (config if "group" in config else {}, call.get("overrides") or {}):
            found.metadata.append(layer.get("metadata") or {})
        for name, entry in call.get("registry", {}).items():
            if "documents" in (getattr(entry, "cfg", None) or {}):
                found.names.update([name, entry.yaml_path.parent.name])
    return found


def results_being_recorded(task: object) -> dict[str, Any] | None:
    """The harness has no hook through which a task could leave a key out of its results."""
    call = next(_callers("lm_eval.evaluator_utils", "_collect_results"), {})
    return call.get("agg_metrics") if call.get("task") is task else None


@dataclass(frozen=True)
class Call:
    """The harness's `evaluate`."""

    lm: Any
    tasks: Mapping[str, Any] = field(default_factory=dict)
    caches_replies: bool = False

    def check(self, *, templated: bool, shows_images: bool) -> None:
        generating = {n: t for n, t in self.tasks.items() if t.OUTPUT_TYPE == "generate_until"}
        with_images = [name for name, t in generating.items() if getattr(t, "MULTIMODAL", False)]
        if without := [name for name in generating if with_images and name not in with_images]:
            raise InputError(
                f"Image tasks ({first_few(with_images)}) and text tasks ({first_few(without)}) "
                "cannot share one call: the back end would drop the images. Run them separately."
            )
        backend_of(self.lm).check_stock_call(templated=templated, shows_images=shows_images)

    def video_mode_for(self, asked: VideoInput) -> VideoMode:
        return backend_of(self.lm).stock_video_mode(asked)

    def warnings(self) -> list[str]:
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
        return warnings + backend_of(self.lm).stock_warnings(self.lm)


def find_call(chat_template: object) -> Call:
    call = next(_callers("lm_eval.evaluator", "evaluate"), {})
    lm = call.get("lm") or getattr(chat_template, "__self__", None)
    cached = isinstance(lm, CachingLM)
    return Call(vars(lm)["lm"] if cached else lm, call.get("eval_tasks", {}), cached)
