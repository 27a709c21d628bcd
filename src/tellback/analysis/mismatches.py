"""Finds the differences in data, prompts and reader that make two runs incomparable."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from tellback.models.generation import Decoding
from tellback.models.record import UNKNOWN_REVISION, ModelRecord
from tellback.models.settings import drop_neutral_settings
from tellback.results.provenance import build_blank_prompts
from tellback.results.record import StageCredit, TaskRecord
from tellback.tasks.benchmark import TaskRun
from tellback.tasks.documents import Doc, get_caption_id, get_question_fields
from tellback.utils.errors import join_few

_READER_ARGUMENTS = ("pretrained", "peft", "dtype", "quantization", "base_url")
_PROMPT_OPTIONS = ("prompt", "prompt_text", "taxonomy", "task")


class Mismatch(NamedTuple):
    """One difference between two runs: what differs, and optionally how."""

    aspect: str
    detail: str = ""

    def __str__(self) -> str:
        return f"{self.aspect} ({self.detail})" if self.detail else self.aspect


def find_other_mismatches(a: TaskRun, b: TaskRun) -> list[Mismatch]:
    """Returns every mismatch except those in the reader and in the caption prompt."""
    mismatches = list(_compare_keys("", _get_stamp(a), _get_stamp(b), ["task", "version"]))
    if a.definition.has_varying_items and b.definition.has_varying_items:
        mismatches += _compare_source_items(a, b)
    else:
        mismatches += _compare_items(a, b)
    mismatches += _compare_keys("prompts: ", vars(a.record), vars(b.record), ["system_instruction"])
    mismatches += _compare_earlier_stages(a, b, of_reader=True)
    return mismatches + _compare_options(a, b, lambda name: name not in _PROMPT_OPTIONS)


def find_prompt_mismatches(a: TaskRun, b: TaskRun) -> list[Mismatch]:
    """Returns the differences in how the captions of two runs were prompted."""
    if _compare_options(a, b, lambda _: True):  # an option explains any difference in the prompts
        return _compare_options(a, b, lambda name: name in _PROMPT_OPTIONS)
    return list(_compare_earlier_stages(a, b, of_reader=False))


def _pair_earlier_stages(a: TaskRecord, b: TaskRecord) -> list[tuple[StageCredit, StageCredit]]:
    """Returns the pairs of earlier stages, matched by task, that both records have."""
    by_task = {stage.task: stage for stage in b.earlier_stages}
    return [(stage, by_task[stage.task]) for stage in a.earlier_stages if stage.task in by_task]


def _compare_earlier_stages(a: TaskRun, b: TaskRun, *, of_reader: bool) -> Iterator[Mismatch]:
    """Yields the differences in the earlier stages that the reader answered, or else in the
    others."""
    tasks = {task.name: task for task in a.definition.chain if task.is_for_reader == of_reader}
    for first, second in _pair_earlier_stages(a.record, b.record):
        if (task := tasks.get(first.task)) is None:
            continue
        versions = first.version, second.version
        if _known_and_different(*versions) and not all(v in task.same_prompts for v in versions):
            yield Mismatch(f"the version of {task.name}", "{} against {}".format(*versions))
        elif first.questions == second.questions and _known_and_different(
            first.prompts, second.prompts
        ):
            yield Mismatch(f"the prompts of {task.name}")
        # A stage may have covered more items than were scored, and then its digests say nothing.
        elif first.n == second.n and _known_and_different(first.questions, second.questions):
            yield Mismatch(f"the documents of {task.name}")


def find_reader_mismatches(a: TaskRun, b: TaskRun) -> list[Mismatch]:
    """Returns the differences between the readers of two runs. Replies scored from a plain file
    have no recorded reader, and a separate warning says so."""
    is_unrecorded = any(run.record.scored_from and not run.record.model for run in (a, b))
    if is_unrecorded or not a.definition.is_for_reader:
        return []
    return [*_compare_readers(a.record, b.record)]


def _compare_options(a: TaskRun, b: TaskRun, include: Callable[[str], bool]) -> list[Mismatch]:
    """Returns the differences in the must-match options whose names `include` accepts."""
    first, second = get_must_match_options(a), get_must_match_options(b)
    prefix = "caption " if a.definition.reads else ""
    return (
        [*_compare_keys(prefix, first, second, filter(include, first))] if first and second else []
    )


def _compare_items(a: TaskRun, b: TaskRun) -> Iterator[Mismatch]:
    """Yields the differences in two runs' item ids, media, questions and prompts."""
    digests = a.record.provenance.prompts, b.record.provenance.prompts
    has_same_questions = a.scored.items_digest == b.scored.items_digest
    has_same_prompts = digests[0] and digests[0] == digests[1]
    if has_same_questions and has_same_prompts and a.scored.media == b.scored.media:
        return  # fast path: no need to walk through the documents
    first, second = ({doc["id"]: doc for doc in run.scored.docs} for run in (a, b))
    shared = [name for name in first if name in second]
    unshared = sorted(first.keys() ^ second.keys())
    is_subset = len(shared) == min(len(first), len(second))
    if unshared and not (is_subset and _was_shortened_by_race(a, b)):
        yield Mismatch("data", f"{len(unshared)} item(s) are in only one: {join_few(unshared, 3)}")
    yield from _compare_media(shared, a.scored.media, b.scored.media)
    changed = [
        n for n in shared if not has_same_questions and _questions_differ(first[n], second[n])
    ]
    if changed:
        old, new = get_question_fields(first[changed[0]]), get_question_fields(second[changed[0]])
        fields = join_few(name for name in old | new if old.get(name) != new.get(name))
        summary = f"{len(changed)} item(s) differ: {join_few(changed, 3)}"
        yield Mismatch("data", f"{summary}; the first in its {fields}")
    elif a.task == b.task:
        if all(digests) and not unshared:
            prompts_differ = digests[0] != digests[1]
        else:  # the digests are missing or cover different items, so compare a sample
            prompts_differ = any(
                build_blank_prompts(a.scored.task, first[name])
                != build_blank_prompts(b.scored.task, second[name])
                for name in shared[:50]
                if "inputs" in first[name] and "inputs" in second[name]
            )
        if prompts_differ:
            yield Mismatch("prompts")


def _compare_media(
    ids: Iterable[str], first: Mapping[str, object], second: Mapping[str, object]
) -> Iterator[Mismatch]:
    """Yields a mismatch if any of these items has different media digests in the two mappings."""
    if changed := [name for name in ids if _known_and_different(first.get(name), second.get(name))]:
        detail = f"the images or frames of {len(changed)} item(s): {join_few(changed, 3)}"
        yield Mismatch("data", detail)


def _was_shortened_by_race(*runs: TaskRun) -> bool:
    """Returns whether a race may explain why two runs have different numbers of items: it ended one
    early, or one has been completed since."""
    races = [run.record.race for run in runs if run.record.race]
    return len(races) == 1 or any(race.is_short for race in races)


def _compare_source_items(a: TaskRun, b: TaskRun) -> Iterator[Mismatch]:
    """Yields the differences in the source data of runs that derive their items from replies."""
    differs = a.scored.items_digest != b.scored.items_digest or a.record.limit != b.record.limit
    if differs and not _was_shortened_by_race(a, b):
        yield Mismatch("data", "the items from which their documents were made")
    first, second = (
        {get_caption_id(doc): run.scored.media[doc["id"]] for doc in run.scored.docs}
        for run in (a, b)
    )
    yield from _compare_media(first, first, second)
    if _known_and_different(a.record.provenance.prompts, b.record.provenance.prompts):
        yield Mismatch("prompts")


def find_shared_ids(a: TaskRun, b: TaskRun) -> set[str]:
    """Returns the ids that denote the same question in both runs. The media must match too, except
    in a task that reads captions, whose captioners may have seen different frames."""
    first, second = a.scored, b.scored
    ids = {doc["id"] for doc in first.docs}
    if first.items_digest != second.items_digest:
        second_docs = {doc["id"]: doc for doc in second.docs}
        pairs = ((doc, second_docs.get(doc["id"])) for doc in first.docs)
        ids = {doc["id"] for doc, other in pairs if other and not _questions_differ(doc, other)}
    if a.definition.reads:
        return ids
    return {name for name in ids if not _known_and_different(first.media[name], second.media[name])}


def find_changed_answers(a: TaskRun, b: TaskRun) -> list[str]:
    """Returns the ids of the questions that two tasks took from the same `documents` hook, and
    whose right answers differ."""
    if a.definition.config["documents"] is not b.definition.config["documents"]:
        return []
    if a.definition.has_varying_items or a.scored.items_digest == b.scored.items_digest:
        return []
    others = {doc["id"]: doc for doc in b.scored.docs}
    pairs = ((doc, others[doc["id"]]) for doc in a.scored.docs if doc["id"] in others)
    return [
        doc["id"]
        for doc, other in pairs
        if doc["target"] != other["target"] and doc.get("options") == other.get("options")
    ]


def _questions_differ(first: Doc, second: Doc) -> bool:
    """Returns whether two documents ask different questions, ignoring groups that only one has."""
    groups = first["groups"].keys() & second["groups"].keys()
    first_fields, second_fields = (
        get_question_fields(doc) | {"groups": {name: doc["groups"][name] for name in groups}}
        for doc in (first, second)
    )
    return first_fields != second_fields


def list_differing_revisions(first: ModelRecord, second: ModelRecord) -> list[str]:
    """Returns the parts of a model, such as its weights, whose known revisions differ."""
    return [
        name
        for name in sorted(first.revisions.keys() & second.revisions.keys())
        if first.revisions[name] != second.revisions[name]
        and not any(model.revisions[name].startswith(UNKNOWN_REVISION) for model in (first, second))
    ]


def _get_stamp(run: TaskRun) -> dict[str, Any]:
    """Returns the task and version stored in a run's documents. An older version with the same
    prompts counts as the current version, which parses its replies again."""
    stamp, task = dict(run.scored.docs[0]["tellback"]), run.scored.task
    if stamp["version"] in task.same_prompts:
        stamp["version"] = task.version
    return stamp


def get_must_match_options(run: TaskRun) -> dict[str, Any] | None:
    """Returns the options that must match, or None if they are unknown, as for a plain file."""
    record, captioning = run.record, run.definition.captioning
    if not record.options or record.caption_options == {} or (captioning and not record.captioner):
        return None
    options, defaults = record.options | (record.caption_options or {}), run.benchmark.must_match
    matched = {
        name: defaults[name] if options.get(name) is None else options[name] for name in defaults
    }
    return matched | {"task": record.caption_task or (captioning and captioning.name)}


def _known_and_different(first: object, second: object) -> bool:
    """Returns whether both values are non-empty and unequal."""
    return bool(first and second and first != second)


def _compare_keys(
    prefix: str, a: Mapping[str, Any], b: Mapping[str, Any], keys: Iterable[str]
) -> Iterator[Mismatch]:
    """Yields a mismatch, named `prefix` plus the key, for each key whose values differ."""
    for key in keys:
        if a.get(key) != b.get(key):
            yield Mismatch(prefix + key, f"{a.get(key)} against {b.get(key)}")


def _compare_readers(a: TaskRecord, b: TaskRecord) -> Iterator[Mismatch]:
    """Yields the differences in the reader's model, revision, arguments and decoding settings."""
    first, second = a.model, b.model
    if not (first and second and a.asked_generation_kwargs and b.asked_generation_kwargs):
        yield Mismatch("readers", "one is unknown: keep the results file beside the samples")
        return
    parts = list_differing_revisions(first, second)
    revisions = _compare_keys("reader's revision: ", first.revisions, second.revisions, parts)
    if first.identity and first.identity == second.identity:  # also a copy in another folder
        yield from revisions
    elif first.name != second.name:
        yield Mismatch("readers", f"{first.name} against {second.name}")
    else:
        yield from revisions
        yield from _compare_keys("reader's ", first.args, second.args, _READER_ARGUMENTS)
        hides_query = "?" in str(first.args.get("base_url")) and first.args == second.args
        if hides_query and _known_and_different(first.identity, second.identity):
            yield Mismatch("the query of the reader's base_url")
    for one, other in _pair_earlier_stages(a, b):
        if _known_and_different(one.reader, other.reader):
            yield Mismatch(f"the reader of {one.task}", f"{one.reader} against {other.reader}")
    applied = [record.generation_kwargs for record in (a, b) if record.generation_kwargs]
    if any(record.replies and not record.replies.requests for record in (a, b)):
        applied = []  # all of that run's replies were known without its reader
    requested = [a.asked_generation_kwargs, b.asked_generation_kwargs]
    settings_a, settings_b = map(_normalize_decoding, applied if len(applied) == 2 else requested)
    # A budget is used only once a reply needs it, so what counts is the one that was on offer.
    if len(applied) == 2 and any(decoding.max_think_toks for decoding in applied):
        settings_a["max_think_toks"], settings_b["max_think_toks"] = (
            decoding.thinking_budget for decoding in requested
        )
    yield from _compare_keys(
        "reader's ", settings_a, settings_b, keys=sorted({*settings_a, *settings_b})
    )
    if len(applied) == 1 and not any(
        applied[0].as_kwargs() == other.as_kwargs() for other in requested
    ):
        yield Mismatch("how the reader was asked", "only one run records the settings that it used")


def _normalize_decoding(decoding: Decoding) -> dict[str, Any]:
    """Returns the decoding settings that must match between two readers."""
    settings = drop_neutral_settings(decoding.as_kwargs())
    # Thinking that is off is no different from a template without the switch.
    return {k: v for k, v in settings.items() if v is not False and k != "max_total_toks"}
