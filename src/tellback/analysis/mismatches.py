"""What, other than the model under test, differs between two results."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import combinations
from typing import Any

from tellback.models.generation import Decoding
from tellback.models.record import UNKNOWN, ModelRecord
from tellback.models.settings import effective
from tellback.results.provenance import prompts_of
from tellback.results.record import TaskRecord
from tellback.results.task_run import TaskRun
from tellback.tasks.documents import Doc, caption_id, question_fields
from tellback.utils.errors import InputError, first_few
from tellback.utils.files import digest

_READER_ARGUMENTS = ("pretrained", "peft", "dtype", "quantization", "base_url")
PROMPT_OPTIONS = ("prompt", "prompt_text", "taxonomy", "task")


def check_alike(
    runs: Sequence[TaskRun], *, allow_different: bool, vary: str | None = None
) -> list[str]:
    """Refuse runs that differ in more than the model, or else return a warning for each pair."""
    notes = []
    for a, b in combinations(runs, 2):
        reader = [] if vary == "reader" else reader_mismatches(a, b)
        prompt = [] if vary == "prompt" else prompt_mismatches(a, b)
        found = other_mismatches(a, b) + reader + prompt
        if not found:
            continue
        summary = f"{labelled(a)} and {labelled(b)} differ in {'; '.join(found)}."
        factor = "reader" if reader else "prompt" if prompt else None
        hint = f" If the {factor} differs on purpose, add --vary {factor}." if factor else ""
        if not allow_different:
            raise InputError(
                f"{summary} Run them with the same settings, or add --allow_different to compare "
                f"them anyway.{hint}"
            )
        notes.append(f"WARNING: {summary} Their difference is not the models' alone.{hint}")
    return notes


def other_mismatches(a: TaskRun, b: TaskRun) -> list[str]:
    """All but the reader and the caption's prompt."""
    found = list(_settings("", _stamp(a), _stamp(b), keys=("task", "version")))
    found += _data_mismatches(a, b)
    found += _settings("prompts: ", vars(a.entry), vars(b.entry), keys=["system_instruction"])
    return found + _option_mismatches(a, b, lambda name: name not in PROMPT_OPTIONS)


def prompt_mismatches(a: TaskRun, b: TaskRun) -> list[str]:
    return _option_mismatches(a, b, PROMPT_OPTIONS.__contains__)


def reader_mismatches(a: TaskRun, b: TaskRun) -> list[str]:
    """The reader behind bare replies is unknown, which their own warning says."""
    is_bare = any(run.entry.scored_from and not run.entry.model for run in (a, b))
    return [] if is_bare or not a.benchmark.caption_task else [*_of_readers(a.entry, b.entry)]


def _option_mismatches(a: TaskRun, b: TaskRun, counts: Callable[[str], bool]) -> list[str]:
    ours, theirs = matched_options(a), matched_options(b)
    prefix = "caption " if a.benchmark.caption_task else ""
    return [*_settings(prefix, ours, theirs, filter(counts, ours))] if ours and theirs else []


def _data_mismatches(a: TaskRun, b: TaskRun) -> Iterator[str]:
    digests = a.entry.provenance.prompts, b.entry.provenance.prompts
    is_one_set = a.scored.items_digest == b.scored.items_digest and a.scored.media == b.scored.media
    if is_one_set and digests[0] and digests[0] == digests[1]:
        return  # which spares every pair of runs a walk through its documents
    first, second = ({doc["id"]: doc for doc in run.scored.docs} for run in (a, b))
    shared, changed = [name for name in first if name in second], []
    if unshared := sorted(first.keys() ^ second.keys()):
        yield f"data ({len(unshared)} item(s) are in only one: {first_few(unshared, 3)})"
    if a.scored.items_digest != b.scored.items_digest:
        changed = [n for n in shared if _is_another(first[n], second[n])]
    seen_by_a, seen_by_b = _media(a), _media(b)
    if other := [n for n in shared if _both_differ(seen_by_a.get(n), seen_by_b.get(n))]:
        yield f"data (the images or frames of {len(other)} item(s): {first_few(other, 3)})"
    if changed:
        yield f"data ({len(changed)} item(s) differ: {first_few(changed, 3)})"
    elif a.task == b.task:
        pairs = (
            [] if all(digests) and not unshared else [(first[n], second[n]) for n in shared[:50]]
        )
        if (not unshared and _both_differ(*digests)) or any(
            prompts_of(a.scored.task, ours) != prompts_of(b.scored.task, theirs)
            for ours, theirs in pairs
            if "inputs" in ours and "inputs" in theirs
        ):
            yield "prompts"


def _is_another(first: Doc, second: Doc) -> bool:
    """A group that only one run has, as a later release may add, changes no question."""
    groups = first["groups"].keys() & second["groups"].keys()
    ours, theirs = (
        question_fields(doc) | {"groups": {name: doc["groups"][name] for name in groups}}
        for doc in (first, second)
    )
    return ours != theirs


def labelled(run: TaskRun) -> str:
    return f"{run.name} ({run.level})" if run.level else run.name


def differing_revisions(first: ModelRecord, second: ModelRecord) -> list[str]:
    return [
        name
        for name in sorted(first.revisions.keys() & second.revisions.keys())
        if first.revisions[name] != second.revisions[name]
        and not any(own.revisions[name].startswith(UNKNOWN) for own in (first, second))
    ]


def _stamp(run: TaskRun) -> dict[str, Any]:
    """Replies to unchanged prompts are read by today's version, whichever one stored them."""
    stamp, task = dict(run.scored.docs[0]["tellback"]), run.scored.task
    return stamp | ({"version": task.version} if stamp["version"] in task.same_prompts else {})


def matched_options(run: TaskRun) -> dict[str, Any] | None:
    """Those that must match. How the captions in a plain file were made is not known."""
    options = run.entry.options if run.entry.caption_options is None else run.entry.caption_options
    if not options or (run.benchmark.caption_task and not run.entry.captioner):
        return None
    unset = run.benchmark.must_match
    own = {name: unset[name] if options.get(name) is None else options[name] for name in unset}
    return own | {"task": run.entry.caption_task or run.benchmark.caption_task}


def _both_differ(first: object, second: object) -> bool:
    return bool(first and second and first != second)


def _media(run: TaskRun) -> Mapping[str, Sequence[str]]:
    """Release 0.1.0 recorded a caption's media only with the captioning."""
    if any(run.scored.media.values()) or not (captioning := run.captioning):
        return run.scored.media
    return {
        doc["id"]: [digest(captioning.scored.media[caption_id(doc)])] for doc in run.scored.docs
    }


def _settings(
    prefix: str, a: Mapping[str, Any], b: Mapping[str, Any], keys: Iterable[str]
) -> Iterator[str]:
    for key in keys:
        if a.get(key) != b.get(key):
            yield f"{prefix}{key} ({a.get(key)} against {b.get(key)})"


def _of_readers(a: TaskRecord, b: TaskRecord) -> Iterator[str]:
    first, second = a.model, b.model
    if not (first and second and a.generation_kwargs and b.generation_kwargs):
        yield "readers (one is unknown: keep the results file beside the samples)"
        return
    if first.name != second.name:
        yield f"readers ({first.name} against {second.name})"
    else:
        revisions = differing_revisions(first, second)
        yield from _settings("reader's revision: ", first.revisions, second.revisions, revisions)
        yield from _settings("reader's ", first.args, second.args, _READER_ARGUMENTS)
        is_one_address = "?" in str(first.args.get("base_url")) and first.args == second.args
        if is_one_address and _both_differ(first.identity, second.identity):
            yield "the query of the reader's base_url"
    both_recorded = all(map(_records_settings, (a, b)))
    ours, theirs = (_decoding(entry, used=both_recorded) for entry in (a, b))
    # A budget is used only once a reply needs it, so what counts is the one that was on offer.
    if both_recorded and (a.generation_kwargs.max_think_toks or b.generation_kwargs.max_think_toks):
        for own, entry in ((ours, a), (theirs, b)):
            own["max_think_toks"] = (entry.asked_generation_kwargs or Decoding()).budget
    yield from _settings("reader's ", ours, theirs, keys=sorted({*ours, *theirs}))


def _records_settings(entry: TaskRecord) -> bool:
    return bool(entry.replies.settings if entry.replies else entry.asked_generation_kwargs)


def _decoding(entry: TaskRecord, *, used: bool) -> dict[str, Any]:
    asked = entry.asked_generation_kwargs or entry.generation_kwargs
    decoding = entry.generation_kwargs if used else asked
    settings = effective(decoding.as_kwargs()) if decoding else {}
    # Thinking that is off is no different from a template without the switch.
    settings = {name: value for name, value in settings.items() if value is not False}
    settings.pop("max_total_toks", None)
    return settings
