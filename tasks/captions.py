"""Captioning, as the benchmarks with a reader share it: its hooks, and captions files."""

from collections.abc import Sequence

from tellback.tasks.definition import reading
from tellback.tasks.documents import Doc
from tellback.tasks.metrics import Metric, Outcome
from tellback.tasks.options import Options, user_path
from tellback.tasks.saved import check_coverage, read_saved
from tellback.utils.answers import without_reasoning
from tellback.utils.errors import InputError, first_few


class CaptionOptions(Options):
    captions: str | None = None
    prompt_text: str | None = None


def instruction(doc: Doc) -> str:
    return str(doc["inputs"]["instruction"])


@reading
def caption(reply: str, _: Doc) -> str:
    return without_reasoning(reply)


def outcome(_: Doc, captions: Sequence[str]) -> Outcome:
    return {"words": len(captions[0].split()), "empty": int(not captions[0]), "picked": captions[0]}


def metrics(_: Sequence[Doc]) -> list[Metric]:
    return [Metric("words", higher_is_better=None), Metric("empty", higher_is_better=False)]


def read_captions(options: CaptionOptions, ids: Sequence[str]) -> tuple[dict[str, str], list[str]]:
    """The captions of `ids` from the option `captions`, and notes about them."""
    if options.captions is None:
        raise InputError(
            "The reader needs captions. Give the option `captions`: "
            """--metadata '{"tellback": {"captions": "captions.json"}}'."""
        )
    path = user_path(options.captions)
    saved = read_saved(path, "caption")
    if saved.docs and "instruction" not in saved.docs[0].get("inputs", {}):
        raise InputError(f"{path}: samples of {saved.task_name}. Give a captioning task's samples.")
    notes = check_coverage(
        ids, saved.replies, path, what="caption", allow_missing=options.allow_missing
    )
    captions = {name: _as_read(saved.replies[name][0]) for name in ids if name in saved.replies}
    if saved.docs:
        captions = {name: text.strip() for name, text in captions.items()}
    if empty := [name for name, text in captions.items() if not text.strip()]:
        notes.append(f"{len(empty)} of {len(captions)} captions are empty: {first_few(empty)}.")
    return captions, notes


def _as_read(text: str) -> str:
    """A caption stays as it is to the byte, unless there is reasoning to take out."""
    visible = without_reasoning(text)
    return text if visible == text.strip() else visible
