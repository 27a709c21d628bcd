"""What, other than the model under test, differs between two results."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from tellback.models.generation import Decoding
from tellback.models.record import UNKNOWN, ModelRecord
from tellback.models.settings import effective
from tellback.results.provenance import prompts_of
from tellback.results.record import StageCredit, TaskRecord
from tellback.results.task_run import TaskRun
from tellback.tasks.documents import Doc, caption_id, question_fields
from tellback.utils.errors import first_few

_READER_ARGUMENTS = ("pretrained", "peft", "dtype", "quantization", "base_url")
PROMPT_OPTIONS = ("prompt", "prompt_text", "taxonomy", "task")


class Mismatch(NamedTuple):
    aspect: str
    detail: str = ""

    def __str__(self) -> str:
        return f"{self.aspect} ({self.detail})" if self.detail else self.aspect


def find_other_mismatches(a: TaskRun, b: TaskRun) -> list[Mismatch]:
    """Finds every mismatch except those in the reader and in the caption's prompt."""
    found = list(_settings("", _stamp(a), _stamp(b), keys=("task", "version")))
    is_varying = a.definition.has_varying_items and b.definition.has_varying_items
    found += _source_mismatches(a, b) if is_varying else _data_mismatches(a, b)
    found += _settings("prompts: ", vars(a.record), vars(b.record), keys=["system_instruction"])
    found += _stage_mismatches(a, b, of_reader=True)
    return found + _option_mismatches(a, b, lambda name: name not in PROMPT_OPTIONS)


def find_prompt_mismatches(a: TaskRun, b: TaskRun) -> list[Mismatch]:
    if _option_mismatches(a, b, lambda _: True):  # an option names the cause of any other prompt
        return _option_mismatches(a, b, PROMPT_OPTIONS.__contains__)
    return list(_stage_mismatches(a, b, of_reader=False))


def _earlier_stages(a: TaskRecord, b: TaskRecord) -> list[tuple[StageCredit, StageCredit]]:
    """Those that both runs have a record of."""
    theirs = {stage.task: stage for stage in b.earlier_stages}
    return [(stage, theirs[stage.task]) for stage in a.earlier_stages if stage.task in theirs]


def _stage_mismatches(a: TaskRun, b: TaskRun, *, of_reader: bool) -> Iterator[Mismatch]:
    """Finds what differs in the earlier stages of the reader, or in those of the model."""
    tasks = {task.name: task for task in a.definition.chain if task.is_for_reader == of_reader}
    for ours, theirs in _earlier_stages(a.record, b.record):
        if (task := tasks.get(ours.task)) is None:
            continue
        versions = ours.version, theirs.version
        if _both_differ(*versions) and not all(v in task.same_prompts for v in versions):
            yield Mismatch(f"the version of {task.name}", "{} against {}".format(*versions))
        elif ours.questions == theirs.questions and _both_differ(ours.prompts, theirs.prompts):
            yield Mismatch(f"the prompts of {task.name}")
        # A stage may have covered more items than were scored, and then its digests say nothing.
        elif ours.n == theirs.n and _both_differ(ours.questions, theirs.questions):
            yield Mismatch(f"the documents of {task.name}")


def find_reader_mismatches(a: TaskRun, b: TaskRun) -> list[Mismatch]:
    """The reader behind bare replies is unknown, which their own warning says."""
    is_bare = any(run.record.scored_from and not run.record.model for run in (a, b))
    return [] if is_bare or not a.definition.is_for_reader else [*_of_readers(a.record, b.record)]


def _option_mismatches(a: TaskRun, b: TaskRun, counts: Callable[[str], bool]) -> list[Mismatch]:
    ours, theirs = matched_options(a), matched_options(b)
    prefix = "caption " if a.definition.reads else ""
    return [*_settings(prefix, ours, theirs, filter(counts, ours))] if ours and theirs else []


def _data_mismatches(a: TaskRun, b: TaskRun) -> Iterator[Mismatch]:
    digests = a.record.provenance.prompts, b.record.provenance.prompts
    is_one_set = a.scored.items_digest == b.scored.items_digest and a.scored.media == b.scored.media
    if is_one_set and digests[0] and digests[0] == digests[1]:
        return  # which spares every pair of runs a walk through its documents
    first, second = ({doc["id"]: doc for doc in run.scored.docs} for run in (a, b))
    shared, changed = [name for name in first if name in second], []
    unshared = sorted(first.keys() ^ second.keys())
    is_nested = len(shared) == min(len(first), len(second))
    if unshared and not (is_nested and _is_raced(a, b)):
        yield Mismatch("data", f"{len(unshared)} item(s) are in only one: {first_few(unshared, 3)}")
    if a.scored.items_digest != b.scored.items_digest:
        changed = [n for n in shared if _is_another(first[n], second[n])]
    seen_by_a, seen_by_b = a.scored.media, b.scored.media
    if other := [n for n in shared if _both_differ(seen_by_a.get(n), seen_by_b.get(n))]:
        yield Mismatch(
            "data", f"the images or frames of {len(other)} item(s): {first_few(other, 3)}"
        )
    if changed:
        ours, theirs = (question_fields(docs[changed[0]]) for docs in (first, second))
        fields = first_few(name for name in ours | theirs if ours.get(name) != theirs.get(name))
        listed = f"{len(changed)} item(s) differ: {first_few(changed, 3)}"
        yield Mismatch("data", f"{listed}; the first in its {fields}")
    elif a.task == b.task:
        pairs = (
            [] if all(digests) and not unshared else [(first[n], second[n]) for n in shared[:50]]
        )
        if (not unshared and _both_differ(*digests)) or any(
            prompts_of(a.scored.task, ours) != prompts_of(b.scored.task, theirs)
            for ours, theirs in pairs
            if "inputs" in ours and "inputs" in theirs
        ):
            yield Mismatch("prompts")


def _is_raced(*runs: TaskRun) -> bool:
    """A race gives its checkpoints samples of different sizes, and their footnotes say so."""
    return any(run.record.race and run.record.race.is_short for run in runs)


def _source_mismatches(a: TaskRun, b: TaskRun) -> Iterator[Mismatch]:
    """Each run made its own items from its replies, so what must agree is the data behind them."""
    is_other = a.scored.items_digest != b.scored.items_digest or a.record.limit != b.record.limit
    if is_other and not _is_raced(a, b):
        yield Mismatch("data", "the items from which their documents were made")
    first, second = (
        {caption_id(doc): run.scored.media[doc["id"]] for doc in run.scored.docs} for run in (a, b)
    )
    if other := [name for name in first if _both_differ(first[name], second.get(name))]:
        yield Mismatch(
            "data", f"the images or frames of {len(other)} item(s): {first_few(other, 3)}"
        )
    if _both_differ(a.record.provenance.prompts, b.record.provenance.prompts):
        yield Mismatch("prompts")


def find_shared_ids(a: TaskRun, b: TaskRun) -> set[str]:
    """The ids that stand for the same question in both. A caption may be about other frames."""
    first, second = a.scored, b.scored
    ids = {doc["id"] for doc in first.docs}
    if first.items_digest != second.items_digest:
        theirs = {doc["id"]: doc for doc in second.docs}
        pairs = ((doc, theirs.get(doc["id"])) for doc in first.docs)
        ids = {doc["id"] for doc, other in pairs if other and not _is_another(doc, other)}
    if a.definition.reads:
        return ids
    return {name for name in ids if not _both_differ(first.media[name], second.media[name])}


def _is_another(first: Doc, second: Doc) -> bool:
    """A group that only one run has changes no question."""
    groups = first["groups"].keys() & second["groups"].keys()
    ours, theirs = (
        question_fields(doc) | {"groups": {name: doc["groups"][name] for name in groups}}
        for doc in (first, second)
    )
    return ours != theirs


def differing_revisions(first: ModelRecord, second: ModelRecord) -> list[str]:
    return [
        name
        for name in sorted(first.revisions.keys() & second.revisions.keys())
        if first.revisions[name] != second.revisions[name]
        and not any(model.revisions[name].startswith(UNKNOWN) for model in (first, second))
    ]


def _stamp(run: TaskRun) -> dict[str, Any]:
    """Replies to unchanged prompts are read by today's version, whichever one stored them."""
    stamp, task = dict(run.scored.docs[0]["tellback"]), run.scored.task
    return stamp | ({"version": task.version} if stamp["version"] in task.same_prompts else {})


def matched_options(run: TaskRun) -> dict[str, Any] | None:
    """Returns the options that must match, or None if they are unknown, as for a plain file."""
    record, captioning = run.record, run.definition.captioning
    if not record.options or record.caption_options == {} or (captioning and not record.captioner):
        return None
    options, unset = record.options | (record.caption_options or {}), run.benchmark.must_match
    matched = {name: unset[name] if options.get(name) is None else options[name] for name in unset}
    return matched | {"task": record.caption_task or (captioning and captioning.name)}


def _both_differ(first: object, second: object) -> bool:
    return bool(first and second and first != second)


def _settings(
    prefix: str, a: Mapping[str, Any], b: Mapping[str, Any], keys: Iterable[str]
) -> Iterator[Mismatch]:
    for key in keys:
        if a.get(key) != b.get(key):
            yield Mismatch(prefix + key, f"{a.get(key)} against {b.get(key)}")


def _of_readers(a: TaskRecord, b: TaskRecord) -> Iterator[Mismatch]:
    first, second = a.model, b.model
    if not (first and second and a.asked_generation_kwargs and b.asked_generation_kwargs):
        yield Mismatch("readers", "one is unknown: keep the results file beside the samples")
        return
    if first.identity and first.identity == second.identity:  # also a copy in another folder
        revisions = differing_revisions(first, second)
        yield from _settings("reader's revision: ", first.revisions, second.revisions, revisions)
    elif first.name != second.name:
        yield Mismatch("readers", f"{first.name} against {second.name}")
    else:
        revisions = differing_revisions(first, second)
        yield from _settings("reader's revision: ", first.revisions, second.revisions, revisions)
        yield from _settings("reader's ", first.args, second.args, _READER_ARGUMENTS)
        is_one_address = "?" in str(first.args.get("base_url")) and first.args == second.args
        if is_one_address and _both_differ(first.identity, second.identity):
            yield Mismatch("the query of the reader's base_url")
    for one, other in _earlier_stages(a, b):
        if _both_differ(one.reader, other.reader):
            yield Mismatch(f"the reader of {one.task}", f"{one.reader} against {other.reader}")
    used = [record.generation_kwargs for record in (a, b) if record.generation_kwargs]
    if any(record.replies and not record.replies.requests for record in (a, b)):
        used = []  # all of that run's replies were known without its reader
    asked = [a.asked_generation_kwargs, b.asked_generation_kwargs]
    ours, theirs = map(_decoding, used if len(used) == 2 else asked)
    # A budget is used only once a reply needs it, so what counts is the one that was on offer.
    if len(used) == 2 and any(decoding.max_think_toks for decoding in used):
        ours["max_think_toks"], theirs["max_think_toks"] = (decoding.budget for decoding in asked)
    yield from _settings("reader's ", ours, theirs, keys=sorted({*ours, *theirs}))
    if len(used) == 1 and not any(used[0].as_kwargs() == other.as_kwargs() for other in asked):
        yield Mismatch("how the reader was asked", "only one run records the settings that it used")


def _decoding(decoding: Decoding) -> dict[str, Any]:
    settings = effective(decoding.as_kwargs())
    # Thinking that is off is no different from a template without the switch.
    settings = {name: value for name, value in settings.items() if value is not False}
    settings.pop("max_total_toks", None)
    return settings
