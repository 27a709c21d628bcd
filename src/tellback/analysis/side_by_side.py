"""Runs as they may stand side by side: on the same items, with every other difference named."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import permutations
from operator import itemgetter

from more_itertools import all_equal, all_unique, flatten, map_reduce

from tellback.analysis.columns import ranked_system
from tellback.analysis.mismatches import same_items
from tellback.models.generation import Decoding
from tellback.models.record import OPERATIONAL, ModelRecord
from tellback.models.settings import effective
from tellback.results import kinds
from tellback.results.notes import Note
from tellback.results.task_run import TaskRun
from tellback.tasks.control_tasks import CONTROL_OPTIONS
from tellback.tasks.documents import caption_id, captions_read
from tellback.tasks.options import Options
from tellback.utils.errors import excerpt
from tellback.utils.secrets import is_secret

Settings = dict[str, dict[str, object]]  # for each part that a run has a record of
# Every other argument and option counts, so that a new one cannot be forgotten.
_NAMES_THE_MODEL = {
    *("pretrained", "peft", "lora_local_path", "delta", "processor", "tokenizer", "model"),
    *("revision", "subfolder", "base_url", "gguf_file"),
}
_OPTION = "option "
_CHOOSES_ITEMS = {
    "data",
    "name",
    "captions",
    "split",
    "allow_missing",
    "allow_unfinished",
    "sample_seed",
    "questions_per_item",
}


def side_by_side(runs: Sequence[TaskRun], *, allow_different: bool) -> list[TaskRun]:
    """Everything that sets runs against each other starts here. Doing it twice changes nothing."""
    if any(run.whole is not run for run in runs):
        return list(runs)
    runs = _share_failed_tests(runs)
    if allow_different:  # otherwise other data is refused
        for family in map_reduce(
            runs, lambda run: (run.benchmark.family, run.set_name, run.split)
        ).values():
            _set_apart(family)
    shown: dict[TaskRun, TaskRun] = {}
    for kind in map_reduce(runs, lambda run: run.kind).values():
        shown |= zip(kind, on_shared_items(kind), strict=True)
    reading = (run for run in runs if run.definition.captioning)
    for row in map_reduce(reading, lambda run: (run.name, run.split, run.comparison_key)).values():
        for run, other in permutations(row, 2):
            if parts := " and ".join(_unlike_parts(run, other)):
                shown[run].beside_others.append(kinds.OTHER_COMMAND(task=other.task, parts=parts))
    return [shown[run] for run in runs]


def _share_failed_tests(runs: Sequence[TaskRun]) -> list[TaskRun]:
    """A reader is tested only in the runs whose replies call for it. If it proves lenient
    there, it is lenient in the others too."""

    def identify_readers(run: TaskRun) -> tuple[object, ...]:
        return run.task, run.record.reader_name, run.record.provenance.reader

    reasons: dict[object, dict[str, str]] = defaultdict(dict)
    for run in runs:
        reasons[identify_readers(run)] |= run.scored.withheld_for_leniency
    shared = []
    for run in runs:
        failed = reasons[identify_readers(run)]
        shared.append(run.withhold(failed) if failed.keys() - run.scored.withheld.keys() else run)
    return shared


def _unlike_parts(a: TaskRun, b: TaskRun) -> Iterator[str]:
    """Two tasks of one checkpoint and benchmark are taken to share their captions and reader."""
    ours, theirs = (captions_read(run.scored.docs) for run in (a, b))
    if any(theirs.get(name, caption) != caption for name, caption in ours.items()):
        yield "other captions"
    if len({a.record.reader_name, b.record.reader_name} - {None}) > 1:
        yield "another reader"


def _set_apart(runs: Sequence[TaskRun]) -> None:
    """The same id may be another question in another set, so such sets are never paired."""
    sets: list[list[TaskRun]] = []
    for run in (run for run in runs if not run.definition.has_varying_items):
        known = next((members for members in sets if same_items(members[0], run)), None)
        if known is None:
            sets.append(known := [])
        known.append(run)
    names = [Options.set_name(members[0].record.options, is_own=True) for members in sets]
    for number, (name, members) in enumerate(zip(names, sets, strict=True), 1):
        is_nameable = all(names) and all_unique(names) and not members[0].benchmark.is_private
        for run in members if len(sets) > 1 else []:
            run.other_set = name if is_nameable else f"set {number}"


def on_shared_items(runs: Sequence[TaskRun]) -> list[TaskRun]:
    out = _out_of_the_race(runs)
    ranked = [run for run in runs if run.has_score and run not in out]
    ids, without, notes = _shared(ranked), _left_out(ranked), list[Note]()
    if ids is not None or without:
        scored, system = ranked[0].scored, ranked_system(ranked)
        counted = (ids or set(scored.replies)) - without.get(scored.metric.name, set())
        kind = kinds.SHARED_RANKED_ITEMS if out else kinds.SHARED_ITEMS
        kind = kinds.SHARED_RAW_ITEMS if system and without else kind
        notes.append(kind(count=len(counted)))
    notes += [kinds.OTHER_SET()] if runs[0].other_set else []
    others = dict(zip(runs, _other_settings(runs), strict=True))
    shown = [
        run.shown(ids, notes + others[run], without)
        if run in ranked
        else run.shown(None, others[run])
        for run in runs
    ]
    for run, as_shown in zip(runs, shown, strict=True):
        as_shown.is_out_of_the_race = run in out
    return shown


def _out_of_the_race(runs: Sequence[TaskRun]) -> list[TaskRun]:
    """Those that lost to a run which is here, and lack items that all the others have. They keep
    their own scores and are not ranked, so that the others need not be cut down to their items."""
    here = {(run.record.name, run.record.provenance.model) for run in runs}
    names = {name for name, _ in here}

    def has_lost(run: TaskRun) -> bool:
        if not ((race := run.record.race) and race.behind):
            return False
        return (
            (race.behind, race.behind_model) in here if race.behind_model else race.behind in names
        )

    def units(run: TaskRun) -> set[str]:
        return set(map(caption_id, run.scored.docs))

    lost = list(filter(has_lost, runs))
    others = [units(run) for run in runs if run not in lost] if lost else []
    common = set.intersection(*others) if others else set()
    return [
        run
        for run in lost
        if run.record.race and run.record.race.is_short and len(units(run)) < len(common)
    ]


def _shared(runs: Sequence[TaskRun]) -> set[str] | None:
    """The items that every run has, or None if each has just those."""
    if len(runs) < 2 or runs[0].definition.has_varying_items:
        return None
    ids = set.intersection(*(same_items(runs[0], run) for run in runs[1:]))
    return ids if ids and any(len(run.scored.docs) > len(ids) for run in runs) else None


def _left_out(runs: Sequence[TaskRun]) -> dict[str, set[str]]:
    """For each metric, the items that any of the runs passes over for want of a reading."""
    if not any(run.scored.left_out for run in runs) or runs[0].definition.has_varying_items:
        return {}
    if all_equal(of_runs := [run.scored.left_out_by_metric() for run in runs]):
        return {}
    pairs = flatten(by_metric.items() for by_metric in of_runs)
    return dict(map_reduce(pairs, itemgetter(0), itemgetter(1), lambda lists: set(flatten(lists))))


def _other_settings(runs: Sequence[TaskRun]) -> Iterator[list[Note]]:
    """For each run, a note with its value of every setting in which the runs' records differ."""
    records = list(map(_settings, runs))
    for own in records:
        values = {}
        for part, settings in own.items():
            known = [record[part] for record in records if part in record]
            for name in sorted(set().union(*known)):
                # A run that does not sample has no seed to differ in.
                having = [other for other in known if name in other or name != "seed"]
                if settings in having and not all_equal(other.get(name) for other in having):
                    owner = "the option" if part.startswith(_OPTION) else f"the {part}'s"
                    values[f"{owner} {name}"] = _spelt(settings.get(name))
        listed = ", ".join(f"{name} {value}" for name, value in values.items())
        yield [kinds.OTHER_SETTINGS(settings=listed, names=", ".join(values))] if values else []


def _spelt(value: object) -> str:
    if value is None:
        return "unset"
    return f"at {value}" if isinstance(value, int | float) else f"at {excerpt(value, 40)}"


def _settings(run: TaskRun) -> Settings:
    record, role = run.record, "captioner" if run.definition.captioning else "model"
    found: Settings = {}
    asked = record.asked_generation_kwargs
    if record.model:
        name = run.definition.answered_by if run.definition.is_for_reader else role
        found[name] = _of_model(record.model, asked, record.seed)
    if record.captioner and run.definition.is_for_reader:
        credit = next((s for s in record.earlier_stages if s.task == record.caption_task), None)
        if credit and credit.decoding:
            found[role] = _of_model(record.captioner, credit.decoding, credit.seed)
        elif earlier := run.captioning and run.captioning.record:
            found[role] = _of_model(record.captioner, earlier.asked_generation_kwargs, earlier.seed)
    # An option that an older record lacks is unknown, and not unset, so each is a part of its own.
    options = record.options | (record.caption_options or {})
    if not record.scored_from:
        for name in sorted(options.keys() - _CHOOSES_ITEMS - set(CONTROL_OPTIONS)):
            found[_OPTION + name] = {name: options[name]}
    return found


def _of_model(model: ModelRecord, decoding: Decoding | None, seed: int | None) -> dict[str, object]:
    passed_over = OPERATIONAL | _NAMES_THE_MODEL
    given: Mapping[str, object] = {**model.args, **model.processor_args}
    settings = {k: v for k, v in given.items() if k not in passed_over and not is_secret(k)}
    if decoding:
        settings |= effective(decoding.as_kwargs()) | {"max_think_toks": decoding.max_think_toks}
        settings |= {"seed": seed} if settings.pop("do_sample", False) else {}
    return settings | ({} if model.has_chat_template else {"chat template": "off"})
