"""What, other than the model under test, differs between two results."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from tellback.models.conditions import effective
from tellback.models.generation import Decoding
from tellback.models.record import UNKNOWN
from tellback.runs.entry import Entry
from tellback.tasks.documents import question_fields
from tellback.tasks.provenance import prompts_of
from tellback.tasks.task_run import TaskRun
from tellback.utils.errors import first_few
from tellback.utils.files import digest

_READER_ARGUMENTS = ("pretrained", "peft", "dtype", "quantization", "base_url")


def mismatches(a: TaskRun, b: TaskRun) -> list[str]:
    first, second = ({doc["id"]: doc for doc in run.scored.docs} for run in (a, b))
    found = list(_settings("", _stamp(a), _stamp(b), keys=("task", "version")))
    shared = [name for name in first if name in second]
    if unshared := sorted(first.keys() ^ second.keys()):
        found.append(f"data ({len(unshared)} item(s) are in only one: {first_few(unshared, 3)})")
    changed = [n for n in shared if question_fields(first[n]) != question_fields(second[n])]
    seen_by_a, seen_by_b = _media(a), _media(b)
    if other := [n for n in shared if _both_differ(seen_by_a.get(n), seen_by_b.get(n))]:
        found.append(f"data (the images or frames of {len(other)} item(s): {first_few(other, 3)})")
    if changed:
        found.append(f"data ({len(changed)} item(s) differ: {first_few(changed, 3)})")
    elif a.task == b.task and (
        any(
            prompts_of(a.scored.task, first[n]) != prompts_of(b.scored.task, second[n])
            for n in shared[:50]
        )
        or (not unshared and _both_differ(a.entry.provenance.prompts, b.entry.provenance.prompts))
    ):
        found.append("prompts")
    found += _settings("prompts: ", vars(a.entry), vars(b.entry), keys=["system_instruction"])
    if a.benchmark.caption_task:
        found += _reader_mismatches(a.entry, b.entry)
    ours, theirs = _options(a), _options(b)
    if ours and theirs:
        found += _settings("caption " if a.benchmark.caption_task else "", ours, theirs, ours)
    return found


def _stamp(run: TaskRun) -> dict[str, Any]:
    """Replies to unchanged prompts are read by today's version, whichever one stored them."""
    stamp, task = dict(run.scored.docs[0]["tellback"]), run.scored.task
    return stamp | ({"version": task.version} if stamp["version"] in task.same_prompts else {})


def _options(run: TaskRun) -> dict[str, Any] | None:
    """Those that must match. How the captions in a plain file were made is not known."""
    options = run.entry.caption_options or run.entry.options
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
    return {doc["id"]: [digest(captioning.scored.media[doc["cluster"]])] for doc in run.scored.docs}


def _settings(
    prefix: str, a: Mapping[str, Any], b: Mapping[str, Any], keys: Iterable[str]
) -> Iterator[str]:
    for key in keys:
        if a.get(key) != b.get(key):
            yield f"{prefix}{key} ({a.get(key)} against {b.get(key)})"


def _reader_mismatches(a: Entry, b: Entry) -> Iterator[str]:
    first, second = a.model, b.model
    if not (first and second and a.generation_kwargs and b.generation_kwargs):
        yield "readers (one is unknown: keep the results file beside the samples)"
        return
    if first.name != second.name:
        yield f"readers ({first.name} against {second.name})"
    else:
        both_known = [
            name
            for name in first.revisions.keys() & second.revisions.keys()
            if not any(own.revisions[name].startswith(UNKNOWN) for own in (first, second))
        ]
        yield from _settings("reader's revision: ", first.revisions, second.revisions, both_known)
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
    departures = [name for e in (a, b) if e.replies for name in e.replies.departures]
    if departures and not both_recorded:
        yield f"how the reader was asked ({', '.join(departures)}), which only one run records"


def _records_settings(entry: Entry) -> bool:
    return bool(entry.replies.settings if entry.replies else entry.asked_generation_kwargs)


def _decoding(entry: Entry, *, used: bool) -> dict[str, Any]:
    asked = entry.asked_generation_kwargs or entry.generation_kwargs
    decoding = entry.generation_kwargs if used else asked
    settings = effective(decoding.as_kwargs()) if decoding else {}
    # Thinking that is off is no different from a template without the switch.
    settings = {name: value for name, value in settings.items() if value is not False}
    settings.pop("max_total_toks", None)
    return settings
