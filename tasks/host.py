"""What a task can learn of the harness run that hosts it, and the runs that it must refuse."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tellback.models.prompt import is_a, is_served
from tellback.utils.errors import InputError, first_few


@dataclass(frozen=True)
class Host:
    lm: Any = None
    tasks: Mapping[str, Any] = field(default_factory=dict)
    caches_replies: bool = False


def find_host(chat_template: object = None) -> Host:
    """Read the model and the task list from the calling `evaluate`.

    The harness hands a task neither, yet both decide whether its images arrive. Nothing is
    changed there, and a contract test pins the names.
    """
    frame = inspect.currentframe()
    while frame is not None:
        called = (frame.f_globals.get("__name__"), frame.f_code.co_name)
        if called == ("lm_eval.evaluator", "evaluate"):
            lm, tasks = frame.f_locals.get("lm"), frame.f_locals.get("eval_tasks", {})
            cached = is_a(lm, "CachingLM")
            return Host(vars(lm)["lm"] if cached else lm, tasks, cached)
        frame = frame.f_back
    return Host(getattr(chat_template, "__self__", None))


def check_host(host: Host, *, chat_template: bool, shows_images: bool) -> None:
    generating = {n: t for n, t in host.tasks.items() if t.OUTPUT_TYPE == "generate_until"}
    with_images = [name for name, task in generating.items() if getattr(task, "MULTIMODAL", False)]
    if without := [name for name in generating if with_images and name not in with_images]:
        raise InputError(
            f"Image tasks ({first_few(with_images)}) and text tasks ({first_few(without)}) cannot "
            "share one call: the back end would drop the images. Run them separately."
        )
    needs_messages = is_a(host.lm, "LocalChatCompletion") or (shows_images and is_served(host.lm))
    if needs_messages and not chat_template:
        raise InputError("This back end takes chat messages. Add --apply_chat_template.")


def host_warnings(host: Host) -> list[str]:
    warnings = []
    if host.caches_replies:
        warnings.append(
            "--use_cache does not record which model gave a reply: a cache file filled by another "
            "checkpoint returns that checkpoint's answers. `tellback run` resumes safely."
        )
    if is_a(host.lm, "OpenAIChatCompletion") and "5" in str(host.lm.model):
        warnings.append(
            "openai-chat-completions samples at temperature 1 from any model with a 5 in its name. "
            "For a served open model, use local-chat-completions."
        )
    return warnings


def empty_reply_alarm(replies: Mapping[str, Sequence[str]]) -> list[str]:
    """For the harness's own server client, which turns a failed request into an empty reply."""
    if not (empty := [name for name, texts in replies.items() if "" in texts]):
        return []
    return [
        f"WARNING: {len(empty)} of {len(replies)} items have an empty reply: {first_few(empty)}. "
        "The harness scores a failed request as one; `tellback run` does not."
    ]
