"""Captioning, as the benchmarks with a reader share it: its hooks, and captions files."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from math import inf
from pathlib import Path

from tellback.models.reply import Reply
from tellback.runs.entry import Entry
from tellback.runs.outputs import Output, outputs_at, owner_of
from tellback.runs.samples import first_document, read_samples
from tellback.tasks.definition import reading
from tellback.tasks.documents import Doc, Documents
from tellback.tasks.metrics import Metric, Outcome, share
from tellback.tasks.options import Options, PathOption, user_path
from tellback.utils.errors import InputError, first_few
from tellback.utils.keyed_texts import check_coverage, read_texts
from tellback.utils.records import DataFile


class CaptionOptions(Options):
    captions: PathOption = None
    prompt_text: str | None = None


@reading
def caption(reply: str, _: Doc) -> str:
    return reply.strip()


def outcome(_: Doc, captions: Sequence[str]) -> Outcome:
    return {"words": len(captions[0].split()), "empty": int(not captions[0]), "picked": captions[0]}


def metrics(_: Sequence[Doc]) -> list[Metric]:
    return [Metric("words", higher_is_better=None, bounds=(0, inf)), share("empty", False)]


@dataclass(frozen=True)
class Captions:
    source: Path
    texts: dict[str, str]
    made_by: Entry | None = None
    unfinished: Collection[str] = ()  # the ids of those that are empty for that reason


def load_captions(path: Path, caption_task: str | None = None) -> Captions:
    """From a file of captions, a captioning task's samples, or the folder of a run."""
    if path.is_dir():
        found = _captioning_in(path, caption_task)
        path = found.file("captions") or found.samples
    file = DataFile(path)
    if (first := first_document(file)) is None:
        replies = {name: Reply(t).separated() for name, t in read_texts(file, "caption").items()}
        entry = owner.entry if (owner := owner_of(path)) else None
        lost = {name for name, reply in replies.items() if reply.in_reasoning}
        texts = {name: reply.text for name, reply in replies.items()}
        return Captions(path, texts, entry, lost.union(entry.unfinished if entry else ()))
    samples = read_samples(file)
    if not _is_captioning(first):
        raise InputError(f"{path}: samples of {samples.task}. Give a captioning task's samples.")
    texts = {name: replies[0].strip() for name, replies in samples.replies.items()}
    entry = outputs_at(path)[0][0].entry
    lost = {name for name, replies in samples.replies.items() if replies[0].in_reasoning}
    return Captions(path, texts, entry, lost.union(entry.unfinished))


def _is_captioning(doc: Doc) -> bool:
    return "instruction" in doc.get("inputs", {})


def _captioning_in(folder: Path, caption_task: str | None) -> Output:
    outputs = [output for run in outputs_at(folder) for output in run]
    found = [output for output in outputs if output.entry.task == caption_task] or [
        output for output in outputs if _is_captioning(first_document(DataFile(output.samples)))
    ]
    if not found:
        raise InputError(
            f"{folder}: holds no finished captions. Give the --output_path of a run that "
            "captioned; under lm_eval that run needs --log_samples."
        )
    if len(found) > 1:
        raise InputError(
            f"{folder}: holds the captions of several runs. Give one of these files: "
            f"{first_few(output.file('captions') or output.samples for output in found)}."
        )
    return found[0]


def with_given_captions(docs: Documents, options: CaptionOptions, caption_task: str) -> Documents:
    """The documents with their captions from the option `captions`."""
    if options.captions is None:
        raise InputError(
            "The reader needs captions. Give the option `captions`: "
            """--metadata '{"tellback": {"captions": "captions.json"}}'."""
        )
    captions = load_captions(user_path(options.captions), caption_task)
    return with_captions(docs, captions, allow_missing=options.allow_missing)


def with_captions(docs: Documents, captions: Captions, *, allow_missing: bool) -> Documents:
    """A document's caption is the one whose id is its cluster."""
    ids, texts = list(dict.fromkeys(doc["cluster"] for doc in docs)), captions.texts
    notes = check_coverage(ids, texts, captions.source, what="caption", allow_missing=allow_missing)
    present = [name for name in ids if name in texts]
    blank = [name for name in present if not texts[name].strip()]
    if empty := [name for name in blank if name not in captions.unfinished]:
        notes.append(f"{len(empty)} of {len(present)} captions are empty: {first_few(empty)}.")
    if lost := [name for name in blank if name in captions.unfinished]:
        notes.append(
            f"WARNING: {len(lost)} of {len(present)} captions were unfinished or refused, and are "
            f"read as empty: {first_few(lost)}."
        )
    kept = (doc for doc in docs if doc["cluster"] in texts)
    captioned = Documents(
        (doc | {"inputs": {"caption": texts[doc["cluster"]]}} for doc in kept), docs.notes + notes
    )
    captioned.captioning = captions.made_by
    return captioned
