"""Captioning, as the benchmarks with a reader share it: its hooks, and captions files."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import inf
from pathlib import Path

from more_itertools import unique_everseen

from tellback.captions import lmms_eval
from tellback.models.record import ModelRecord
from tellback.models.reply import Reply
from tellback.results import kinds
from tellback.results.notes import Note
from tellback.results.outputs import Output, outputs_at, owner_of
from tellback.results.record import TaskRecord
from tellback.results.samples import check_coverage, first_document, read_samples
from tellback.tasks.definition import reading
from tellback.tasks.documents import Doc, Documents, caption_id
from tellback.tasks.metrics import Metric, Outcome, share
from tellback.tasks.options import Options, PathOption, user_path
from tellback.utils.errors import InputError, first_few
from tellback.utils.files import digest
from tellback.utils.records import DataFile
from tellback.utils.records.keyed_texts import read_texts

_NULLS = {"none", "nan", "null", "#n/a", "n/a", "na", "<na>", "nat", "#value!", "#name?", "#ref!"}


class CaptionOptions(Options):
    captions: PathOption = None
    prompt_text: str | None = None
    blind: bool = False
    direct: bool = False


def wanted_controls(options: Options) -> list[str]:
    names = ("blind", "direct") if isinstance(options, CaptionOptions) else ()
    return [name for name in names if getattr(options, name)]


def refuse_controls(options: Options, command: str) -> None:
    for name in wanted_controls(options):
        raise InputError(
            f"The option {name} puts further questions to a model, which {command} cannot do. Use "
            "`tellback run` for it, or leave it out."
        )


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
    made_by: TaskRecord | None = None
    unfinished: Collection[str] = ()  # the ids of those that are empty for that reason
    media: Mapping[str, Sequence[str]] = field(default_factory=dict)  # digests, where known
    notes: Sequence[Note] = ()


def load_captions(path: Path, caption_task: str | None = None) -> Captions:
    """From a file of captions, a captioning task's samples, or the folder of a run."""
    if path.is_dir():
        path, *others = found = captions_in(folder := path, caption_task)
        if others:
            raise InputError(
                f"{folder}: holds the captions of several runs. Give one of these files: "
                f"{first_few(found)}."
            )
    file = DataFile(path)
    if lmms_eval.is_samples_file(file):
        logged = lmms_eval.read_evaluation(path)
        # Its options are not ours, so none are recorded.
        model = ModelRecord(name=logged.model, backend="lmms-eval") if logged.model else None
        made_by = TaskRecord(task=caption_task or "", model=model) if model else None
        return replace(_plain(path, logged.captions), made_by=made_by)
    if (first := first_document(file)) is not None:
        if not _is_captioning(first):
            task = read_samples(file).task
            raise InputError(
                f"{path}: holds samples of {task}, which are not captions. Give the samples file "
                "of a captioning task."
            )
        return _of_a_run(outputs_at(path)[0][0], path)
    owner = owner_of(path)
    if owner and not owner.is_edited("captions") and owner.samples.exists():
        return _of_a_run(owner, path)
    captions = _plain(path, read_texts(file, "caption"))
    if owner is None or not owner.is_edited("captions"):
        return replace(captions, made_by=owner.entry if owner else None)
    edited = kinds.EDITED_CAPTIONS(file=path.name, model=owner.entry.tested_model)
    return replace(captions, notes=[edited])


def _plain(path: Path, texts: Mapping[str, str]) -> Captions:
    replies = {name: Reply(text).separated() for name, text in texts.items()}
    lost = {name for name, reply in replies.items() if reply.in_reasoning}
    return Captions(path, {name: reply.text for name, reply in replies.items()}, None, lost)


def _of_a_run(output: Output, source: Path) -> Captions:
    samples, entry = output.read(), output.entry
    texts = {name: replies[0].strip() for name, replies in samples.replies.items()}
    lost = {name for name, replies in samples.replies.items() if replies[0].in_reasoning}
    return Captions(
        source, texts, entry, lost.union(entry.unfinished), samples.media, entry.typed_caveats
    )


def _is_captioning(doc: Doc) -> bool:
    return "instruction" in doc.get("inputs", {})


def captions_in(folder: Path, caption_task: str | None) -> list[Path]:
    """A file for each run that captioned in a folder."""
    outputs = [output for run in outputs_at(folder) for output in run]
    found = [output for output in outputs if output.entry.task == caption_task] or [
        output for output in outputs if _is_captioning(first_document(DataFile(output.samples)))
    ]
    files = [own if (own := o.file("captions")) and own.exists() else o.samples for o in found]
    if not (files := files or distinct(lmms_eval.samples_files(folder))):
        raise InputError(
            f"{folder}: holds no finished captions. Give the --output_path of a run that "
            "captioned; under lm_eval or lmms_eval that run needs --log_samples."
        )
    return files


def distinct(files: Iterable[Path]) -> list[Path]:
    """One file for each set of captions."""

    def whole(path: Path) -> frozenset[Path]:
        is_part = path.suffix == ".jsonl" and lmms_eval.is_samples_file(DataFile(path))
        return lmms_eval.read_evaluation(path).files if is_part else frozenset([path.resolve()])

    return list(unique_everseen(files, whole))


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
    ids, texts = list(dict.fromkeys(caption_id(doc) for doc in docs)), captions.texts
    notes = check_coverage(ids, texts, captions.source, what="caption", allow_missing=allow_missing)
    present = [name for name in ids if name in texts]
    blank = [name for name in present if not texts[name].strip()]
    if empty := [name for name in blank if name not in captions.unfinished]:
        notes.append(kinds.EMPTY_CAPTIONS(empty, total=len(present)))
    if lost := [name for name in blank if name in captions.unfinished]:
        notes.append(kinds.LOST_CAPTIONS(lost, total=len(present)))
    if null := [name for name in present if texts[name].strip().lower() in _NULLS]:
        notes.append(kinds.NULL_CAPTIONS(null, total=len(present), word=texts[null[0]].strip()))
    inputs: dict[str, Doc] = {name: {"caption": texts[name]} for name in present}
    for name in filter(captions.media.get, present):
        inputs[name]["described"] = [digest(captions.media[name])]
    kept = (doc for doc in docs if caption_id(doc) in texts)
    captioned = Documents(
        (doc | {"inputs": dict(inputs[caption_id(doc)])} for doc in kept),
        [*docs.notes, *notes, *captions.notes],
    )
    captioned.captioning, captioned.stamp = captions.made_by, docs.stamp
    return captioned
