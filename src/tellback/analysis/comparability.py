"""Decides whether runs are comparable, and on which items. `align_runs` is the only entry point."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations, permutations

from more_itertools import all_equal, flatten, map_reduce

from tellback.analysis.baselines import find_submitted_system
from tellback.analysis.grouping import (
    group_across_levels,
    group_by_kind,
    group_for_pairing,
    separate_data_sets,
)
from tellback.analysis.mismatches import (
    find_changed_answers,
    find_other_mismatches,
    find_prompt_mismatches,
    find_reader_mismatches,
    find_shared_ids,
)
from tellback.analysis.run_settings import build_settings_notes
from tellback.results import kinds
from tellback.results.notes import Note
from tellback.tasks.benchmark import TaskRun
from tellback.tasks.documents import collect_input_captions, get_caption_id
from tellback.utils.errors import InputError, join_few, unknown_name_error


@dataclass(frozen=True)
class Alignment:
    """Runs that are ready to be compared. Each is restricted to the items that its column shares,
    and carries the footnotes on how it differs from the other runs."""

    runs: list[TaskRun]
    vary: str | None  # the factor that differs on purpose
    pairings: list[list[TaskRun]]  # the groups within which `compare` tests every pair
    mismatches: Mapping[tuple[TaskRun, TaskRun], Note]  # by pair of unrestricted runs

    def list_mismatches(self, runs: Sequence[TaskRun]) -> list[Note]:
        """Returns a warning for each pair of these runs that differs in more than the model."""
        pairs = combinations((run.whole for run in runs), 2)
        return [self.mismatches[pair] for pair in pairs if pair in self.mismatches]


def align_runs(
    runs: Sequence[TaskRun],
    *,
    allow_different: bool,
    vary: str | None = None,
    metric: str | None = None,
    paired: bool = False,
    separate_sets: bool = True,
) -> Alignment:
    """Checks that the runs are comparable, and restricts them to the items that they share.

    Runs that differ in data, prompts or reader raise an InputError. With `allow_different` they
    get a warning instead, and with `separate_sets` each data set then gets its own columns.
    `metric` replaces the headline. `paired` also forms the pairings, which may span two tasks.
    """
    runs = _propagate_reader_failures(runs)
    if allow_different and separate_sets:
        runs = separate_data_sets(runs)
    restricted: dict[TaskRun, TaskRun] = {}
    for same_kind in map_reduce(runs, lambda run: run.kind).values():
        restricted |= zip(same_kind, _restrict_to_shared_items(same_kind), strict=True)
    for run, notes in _check_rows(runs, allow_different=allow_different).items():
        if _is_separated_from_a_rival(run, runs):
            notes.append(kinds.OTHER_SET())
        if notes:
            view = restricted[run]
            restricted[run] = view.replace(beside_others=[*view.beside_others, *notes])
    aligned = [restricted[run] for run in runs]
    if metric:
        aligned = _select_metric(aligned, metric)

    pairings = group_for_pairing(aligned) if paired else []
    groups = [*pairings, *group_across_levels(aligned), *group_by_kind(aligned)]
    pairs = flatten(combinations((run.whole for run in group), 2) for group in groups)
    mismatches = {
        (a, b): warning
        for a, b in dict.fromkeys(pairs)
        if (warning := _check_pair(a, b, vary, allow_different=allow_different))
    }
    pairings = [
        group if all_equal(run.kind for run in group) else _restrict_to_shared_items(group)
        for group in pairings
    ]
    return Alignment(aligned, vary, pairings, mismatches)


def _is_separated_from_a_rival(run: TaskRun, runs: Sequence[TaskRun]) -> bool:
    """Returns whether another checkpoint ran this benchmark, but only on other data sets."""
    if not run.other_set:
        return False
    rivals = {other.name for other in runs if other.benchmark.family == run.benchmark.family}
    return bool(rivals - {other.name for other in runs if other.kind == run.kind})


def _check_pair(a: TaskRun, b: TaskRun, vary: str | None, *, allow_different: bool) -> Note | None:
    """Returns a warning if two runs differ in more than the model and the factor `vary`.
    Raises an InputError instead unless `allow_different` is set."""
    in_reader = [] if vary == "reader" else find_reader_mismatches(a, b)
    in_prompt = [] if vary == "prompt" else find_prompt_mismatches(a, b)
    mismatches = find_other_mismatches(a, b) + in_reader + in_prompt
    if not mismatches:
        return None
    hint = ""
    if in_reader or in_prompt:
        factor = "reader" if in_reader else "prompt"
        hint = f" If the {factor} differs on purpose, add --vary {factor}."
    first, second, differences = a.name_and_level, b.name_and_level, "; ".join(map(str, mismatches))
    if not allow_different:
        raise InputError(
            f"{first} and {second} differ in {differences}. Run them with the same settings, "
            f"or add --allow_different to compare them anyway.{hint}"
        )
    aspects = ", ".join(dict.fromkeys(mismatch.aspect for mismatch in mismatches))
    return kinds.NOT_ALIKE(a=first, b=second, differences=differences, aspects=aspects, hint=hint)


def _select_metric(runs: Sequence[TaskRun], metric: str) -> list[TaskRun]:
    """Returns the runs that have `metric` (NAME or NAME,FILTER), with it as their headline."""
    name, _, filter_name = map(str.strip, metric.partition(","))
    selected = [run for run in runs if name in run.scored.metrics]
    if not selected:
        raise unknown_name_error(
            "metric", name, {known for run in runs for known in run.scored.metrics}
        )
    for run in selected:
        if filter_name and filter_name not in run.definition.filters:
            raise unknown_name_error(f"filter of {run.task}:", filter_name, run.definition.filters)
    return [run.with_headline(name, filter_name or run.scored.headline[1]) for run in selected]


def _propagate_reader_failures(runs: Sequence[TaskRun]) -> list[TaskRun]:
    """Withholds a metric from all of a task's runs that share a reader model, if any of them found
    that reader too lenient. A reader is tested only in the runs whose replies call for the test."""
    readers = [(run.task, run.record.reader_name, run.record.provenance.reader) for run in runs]
    failures: dict[object, dict[str, str]] = defaultdict(dict)
    for run, reader in zip(runs, readers, strict=True):
        failures[reader] |= run.scored.withheld_for_leniency
    updated = []
    for run, reader in zip(runs, readers, strict=True):
        if failures[reader].keys() - run.scored.withheld.keys():
            updated.append(run.replace(given_scored=run.scored.withhold(failures[reader])))
        else:
            updated.append(run)
    return updated


def _check_rows(runs: Sequence[TaskRun], *, allow_different: bool) -> dict[TaskRun, list[Note]]:
    """Returns notes where one checkpoint's tasks on a benchmark differ in captions, reader or
    answer key. Another answer key raises an InputError unless `allow_different` is set."""
    notes: dict[TaskRun, list[Note]] = {run: [] for run in runs}
    rows = map_reduce(runs, lambda run: (run.name, run.split, run.comparison_key))
    for run, other in flatten(permutations(row, 2) for row in rows.values()):
        parts = []
        if changed := find_changed_answers(run, other):
            if not allow_different:
                raise InputError(
                    f"{run.task} and {other.task} of {run.name} ran on two versions of their data, "
                    f"with other right answers for {join_few(changed)}. Run the older one again, "
                    "or add --allow_different."
                )
            parts.append("another answer key")
        if run.definition.captioning and other.definition.captioning:
            captions = collect_input_captions(run.scored.docs)
            others = collect_input_captions(other.scored.docs)
            if any(others.get(item, text) != text for item, text in captions.items()):
                parts.append("other captions")
            if len({run.record.reader_name, other.record.reader_name} - {None}) > 1:
                parts.append("another reader")
        if parts:
            notes[run].append(kinds.OTHER_COMMAND(task=other.task, parts=" and ".join(parts)))
    return notes


def _restrict_to_shared_items(runs: Sequence[TaskRun]) -> list[TaskRun]:
    """Returns copies of the runs on the items that they all scored, with footnotes on that and on
    differing settings. Runs without a score, or that a race eliminated, keep all their items."""
    eliminated = _find_eliminated_runs(runs)
    ranked = [run for run in runs if run.has_score and run not in eliminated]
    shared_ids, unscored_ids = _find_ids_to_keep(ranked), _find_unscored_ids(ranked)
    # A row that was completed after a race shows its own score, and is ranked on the shared items.
    is_raced = shared_ids is not None and {bool(run.record.race) for run in ranked} == {True, False}
    notes = []
    if shared_ids is not None or unscored_ids:
        scored = ranked[0].scored
        counted = (shared_ids or set(scored.replies)) - unscored_ids.get(scored.metric.name, set())
        if is_raced:
            notes.append(kinds.COMPARED_ON_SHARED_ITEMS(count=len(counted)))
        elif unscored_ids and find_submitted_system(ranked):
            notes.append(kinds.SHARED_RAW_ITEMS(count=len(counted)))
        elif eliminated:
            notes.append(kinds.SHARED_RANKED_ITEMS(count=len(counted)))
        elif any(run.scored.has_untested_scores for run in ranked):
            notes.append(kinds.SHARED_TESTED_ITEMS(count=len(counted)))
        else:
            notes.append(kinds.SHARED_ITEMS(count=len(counted)))
    views = []
    for run, settings_notes in zip(runs, build_settings_notes(runs), strict=True):
        if run in ranked:
            view = run.restrict(
                shared_ids,
                unscored_ids,
                beside_others=[*run.beside_others, *notes, *settings_notes],
                shows_whole_score=is_raced,
            )
        else:
            view = run.restrict(
                None,
                beside_others=[*run.beside_others, *settings_notes],
                is_out_of_the_race=run in eliminated,
            )
        views.append(view)
    return views


def _find_eliminated_runs(runs: Sequence[TaskRun]) -> list[TaskRun]:
    """Returns the runs that lost a race to one of `runs` and have fewer items than the others.
    They are not ranked, so that the other runs need not be cut down to their items."""
    models = {(run.record.name, run.record.provenance.model) for run in runs}

    def lost_to_one_of_the_runs(run: TaskRun) -> bool:
        race = run.record.race
        if not (race and race.behind):
            return False
        if race.behind_model:
            return (race.behind, race.behind_model) in models
        return any(name == race.behind for name, _ in models)

    losers = list(filter(lost_to_one_of_the_runs, runs))
    if not 0 < len(losers) < len(runs):
        return []
    items = {run: set(map(get_caption_id, run.scored.docs)) for run in runs}
    shared = set.intersection(*(items[run] for run in runs if run not in losers))
    return [
        run
        for run in losers
        if run.record.race and run.record.race.is_short and len(items[run]) < len(shared)
    ]


def _find_ids_to_keep(runs: Sequence[TaskRun]) -> set[str] | None:
    """Returns the ids of the items that all the runs have, or None if no run needs restricting."""
    if len(runs) < 2 or runs[0].definition.has_varying_items:
        return None
    ids = set.intersection(*(find_shared_ids(runs[0], run) for run in runs[1:]))
    return ids if ids and any(len(run.scored.docs) > len(ids) for run in runs) else None


def _find_unscored_ids(runs: Sequence[TaskRun]) -> dict[str, set[str]]:
    """Returns, for each metric, the items that any run left out because its reply was unparsed.
    The result is empty if all the runs left out the same items."""
    if not any(run.scored.left_out for run in runs) or runs[0].definition.has_varying_items:
        return {}
    left_out = [run.scored.list_left_out() for run in runs]
    if all_equal(left_out):
        return {}
    unscored: dict[str, set[str]] = {}
    for metric, ids in flatten(by_metric.items() for by_metric in left_out):
        unscored.setdefault(metric, set()).update(ids)
    return unscored
