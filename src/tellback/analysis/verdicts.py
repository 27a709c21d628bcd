"""Writes the sentences that say which checkpoint leads, and whether the lead is significant."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import combinations
from typing import TypedDict

from tellback.analysis.average import TITLE, AverageColumn
from tellback.analysis.baselines import find_submitted_system
from tellback.analysis.grouping import RankAgreement, group_across_levels
from tellback.analysis.lengths import compute_truncated_leads, get_truncated_scores
from tellback.analysis.ranking import Rankable, Ranking, rank_by_headline
from tellback.results import kinds
from tellback.results.notes import Note
from tellback.tasks.benchmark import TaskRun
from tellback.tasks.metrics import SHARE
from tellback.utils.errors import join_few
from tellback.utils.render.cells import Interval, PValue, Unit
from tellback.utils.stats.intervals import Difference

_MAX_NAMED = 2


class Sentence(TypedDict):
    subject: str  # the task or benchmark that it is about
    text: str


class Verdict(TypedDict):
    verdict: str  # a line for each of `typed_verdict`
    typed_verdict: list[Sentence]


def build_verdict(sentences: Sequence[Sentence]) -> Verdict:
    """Returns a result's concluding sentences, both as one text and as records."""
    return Verdict(verdict="\n".join(format_sentences(sentences)), typed_verdict=list(sentences))


def add_sentences(result: Verdict, sentences: Sequence[Sentence]) -> None:
    """Appends the sentences to both forms of the result's verdict."""
    result.update(build_verdict([*result["typed_verdict"], *sentences]))


def format_sentences(sentences: Sequence[Sentence]) -> list[str]:
    """Formats each sentence as "subject: text"."""
    return [f"{sentence['subject']}: {sentence['text']}" for sentence in sentences]


def describe_standing(
    runs: Sequence[TaskRun], short_names: Mapping[str, str], mismatches: Sequence[Note]
) -> Sentence:
    """Returns the verdict on one task: which run leads, by how much, and with what caveats."""
    ranking = rank_by_headline(runs)
    leader = next((run for run in runs if [run.name] == ranking.ranked[:1]), runs[0])
    if not ranking.ranked:
        parts = [f"There is no {leader.scored.metric.name} on these items."]
    elif len(ranking.ranked) == 1:
        parts = [_describe_single_score(ranking, short_names, leader.chance)]
    else:
        parts = [_describe_lead(ranking, short_names, leader.clusters_are)]
    parts.append(_describe_truncated_lead(runs, ranking, short_names))
    if stopped := [run.name for run in runs if run.is_out_of_the_race]:
        parts.append(f"The race stopped {_join_names(stopped, short_names, 'and')} earlier.")
    if unscored := [run.name for run in runs if not run.has_score]:
        verb = "have" if len(unscored) > 1 else "has"
        parts.append(f"{_join_names(unscored, short_names, 'and')} {verb} no score.")
    if system := find_submitted_system(runs):
        parts.append(f"This goes by the system that `export` submits: {system}.")
    parts += [
        describe_other_differences(runs, mismatches),
        leader.findings.verdict if leader.has_score else "",
    ]
    return Sentence(subject=leader.title, text=" ".join(filter(None, parts)))


def describe_average(
    average: AverageColumn, short_names: Mapping[str, str], mismatches: Sequence[Note]
) -> Sentence:
    """Returns the verdict on the average: which run leads, and which have no average."""
    ranking, parts = average.ranking, []
    if len(ranking.ranked) == 1:
        parts.append(_describe_single_score(ranking, short_names))
    elif ranking.ranked:
        parts.append(_describe_lead(ranking, short_names, average.clusters_are))
    if stopped := [name for name in average.scores if name in ranking.stopped]:
        parts.append(f"The race stopped {_join_names(stopped, short_names, 'and')} earlier.")
    if lacking := [name for name in short_names if name not in average.scores]:
        names = _join_names(lacking, short_names, "and")
        parts.append(f"There is no average for {names}, for lack of a score in some column.")
    parts.append(describe_other_differences(average.runs, mismatches))
    return Sentence(subject=TITLE, text=" ".join(filter(None, parts)))


def describe_other_differences(runs: Sequence[TaskRun], mismatches: Sequence[Note] = ()) -> str:
    """Returns a sentence that names the settings or aspects in which the runs differ, or ""."""
    notes = (note for run in runs for note in run.beside_others)
    aspects = [note.facts["names"] for note in notes if note.kind == kinds.OTHER_SETTINGS.name]
    aspects = aspects or [note.facts["aspects"] for note in mismatches]
    text = ", ".join(map(str, dict.fromkeys(aspects)))
    return f"The runs also differ in {text}." if aspects else ""


def _describe_single_score(
    ranking: Ranking, short_names: Mapping[str, str], chance: float | None = None
) -> str:
    """Returns a sentence with the only ranked score, its interval and the score by chance."""
    name, unit = ranking.ranked[0], ranking.unit
    score = ranking.observed[name].estimate
    interval = f" (95% interval {Interval(score.ci95, unit)})" if score.ci95 else ""
    guessing = "" if chance is None else f", where guessing would get {unit.format_value(chance)}"
    end = " Lower is better." if ranking.higher_is_better is False else ""
    return f"{short_names[name]} scores {unit.format_value(score.value)}{interval}{guessing}.{end}"


def _describe_lead(ranking: Ranking, short_names: Mapping[str, str], noun: str) -> str:
    """Returns a sentence on the leader's score and on whether its lead is significant.
    `noun` names the clusters, such as "images"."""
    unit, (first, second, *_) = ranking.unit, ranking.ranked
    score = unit.format_value(ranking.observed[first].estimate.value)
    ties = [*ranking.best[1:], *ranking.tied]
    if ranking.higher_is_better is None:
        return (
            f"{short_names[first]} has the highest value, {score}; this metric has no better end."
        )
    untested = [name for name, lead in ranking.leads.items() if lead.p is None]
    nearest = [*ties, *untested, second][0]
    lead = ranking.leads[nearest]
    direction = "" if ranking.higher_is_better else " (lower is better)"
    if len(ranking.best) > 1:
        leaders = _join_names(ranking.best, short_names, "and")
        text = f"{leaders} share the lead with {score}{direction}"
        if ranking.tied:
            rivals = _join_names(ranking.tied, short_names, "or")
            text += f", and cannot be told apart from {rivals}"
        return f"{text}. {_describe_power(lead, unit, noun)}".strip()
    text = f"{short_names[first]} leads with {score}{direction}"
    if lead.value is None or lead.p is None or not ranking.best:
        return f"{text}, but that cannot be tested on these items."
    if ties:
        evidence = _format_lead(lead, unit, short_names[nearest] if len(ties) > 1 else None)
        rivals = _join_names(ties, short_names, "or")
        text += f", but cannot be told apart from {rivals} {evidence}."
        return f"{text} {_describe_power(lead, unit, noun)}".strip()
    if len(ranking.ranked) > 2 or ranking.stopped:
        evidence = _format_lead(lead, unit, short_names[nearest])
        return f"{text}, clearly ahead of all the others {evidence}."
    return f"{text}, clearly ahead of {short_names[nearest]} {_format_lead(lead, unit, None)}."


def _format_lead(lead: Difference, unit: Unit, rival: str | None) -> str:
    """Formats a lead in parentheses, with the rival if given, the interval and the p-value."""
    against = "" if rival is None else f" against {rival}"
    return (
        f"({unit.format_difference(lead.value, signed=True)}{against}, {_format_test(lead, unit)})"
    )


def describe_truncated_pair(a: TaskRun, b: TaskRun, tests: int) -> str:
    """Returns a sentence on whether the lead between two runs survives truncation, or ""."""
    if a.task != b.task or not (get_truncated_scores(a) and get_truncated_scores(b)):
        return ""
    ranking = replace(rank_by_headline([a, b]), min_tests=tests)
    return _describe_truncated_lead([a, b], ranking, {run.name: run.name for run in (a, b)})


def _describe_truncated_lead(
    runs: Sequence[TaskRun], ranking: Ranking, short_names: Mapping[str, str]
) -> str:
    """Returns a sentence on whether a significant lead survives truncating the captions, or ""."""
    if not (leads := list(compute_truncated_leads(runs, ranking))):
        return ""
    lost = [lead for lead in leads if not lead.is_significant]
    gone = [lead for lead in lost if lead.is_gone]
    lead = (gone or lost or leads)[0]  # the worst case for the leader
    similar = [x for x in lost if (x.word_limit, x.is_gone) == (lead.word_limit, lead.is_gone)]
    start = "At equal length, with" if lead.is_equal_length else "With"
    opening = f"{start} each caption cut to {lead.word_limit} words"
    rival = short_names[lead.rival] if len(similar or leads) > 1 else None
    evidence = _format_lead(lead.difference, ranking.unit, rival)
    if not lost:
        unequal = "" if lead.is_equal_length else " The captions still differ in length there."
        return f"{opening}, it keeps its lead {evidence}.{unequal}"
    rivals = _join_names([other.rival for other in similar], short_names, "and")
    state = "gone" if lead.is_gone else "no longer clear"
    return f"{opening}, its lead over {rivals} is {state} {evidence}."


def _join_names(names: Sequence[str], short_names: Mapping[str, str], conjunction: str) -> str:
    """Joins the runs' short names as in "a, b and c", or "a, b and 3 others" if there are many."""
    shown = [short_names[name] for name in names]
    if len(shown) > _MAX_NAMED + 1:
        shown[_MAX_NAMED:] = [f"{len(shown) - _MAX_NAMED} others"]
    return f" {conjunction} ".join(filter(None, [", ".join(shown[:-1]), *shown[-1:]]))


def describe_agreement(agreement: RankAgreement, short_names: Mapping[str, str]) -> str:
    """Returns a sentence on how similarly two readers or prompts rank the checkpoints."""
    subject = f"The {agreement['factor']}s {agreement['a']} and {agreement['b']}"
    count, swapped = agreement["checkpoints"], agreement["swapped"]
    if count < 2:
        return f"{subject} share fewer than two checkpoints, so there is no rank agreement."
    if agreement["kendall"] is None:
        return f"{subject} have no rank agreement, since one scores all the checkpoints alike."
    tau, rho = agreement["kendall"], agreement["spearman"]
    figures = f"rank agreement: Kendall's tau {tau:.2f}, Spearman {rho:.2f}"
    if not swapped:
        return f"{subject} swap none of the {count} checkpoints ({figures})."
    pairs = join_few((f"{short_names[a]} with {short_names[b]}" for a, b in swapped), 3)
    return f"{subject} rank the {count} checkpoints differently ({figures}). They swap {pairs}."


def describe_factor_effects(
    runs: Sequence[TaskRun], short_names: Mapping[str, str]
) -> Iterator[Sentence]:
    """Yields how the `--vary` factor changes the score, for each task with only one checkpoint."""
    for task_runs in group_across_levels(runs):
        if len({run.name for run in task_runs}) == 1:
            pairs = list(combinations(task_runs, 2))
            for a, b in pairs:
                unit = rank_by_headline([a]).unit
                gap = b.scored.observed().compute_difference(a.scored.observed(), len(pairs))
                yield Sentence(
                    subject=a.benchmark.family,
                    text=f"For {short_names[a.name]}, the {b.level} minus the {a.level} is "
                    f"{unit.format_difference(gap.value)} ({_format_test(gap, unit)}).",
                )


def describe_pair(a: str, b: str, difference: Difference, score: Rankable, noun: str) -> str:
    """Returns a sentence on which of two checkpoints is better. `difference` is b − a, `score` is
    either one's score, and `noun` names the clusters."""
    higher_is_better = score.metric.higher_is_better
    if difference.p is None or difference.value is None:
        return f"{a} and {b} cannot be tested on these items."
    if difference.is_significant:
        b_wins = difference.value <= 0 if higher_is_better is False else difference.value > 0
        first, second = (b, a) if b_wins else (a, b)
        relation = "scores higher" if higher_is_better is None else "is better"
        return f"{first} {relation} than {second} ({PValue(difference.p).text})."
    power = _describe_power(difference, Unit.from_is_share(score.limits == SHARE), noun)
    return f"no clear difference between {a} and {b}. {power}".strip()


def _format_test(difference: Difference, unit: Unit) -> str:
    """Formats a difference's 95% interval and p-value."""
    if difference.p is None:
        return "which cannot be tested on these items"
    interval = Interval(difference.ci95, unit, signed=True)
    return f"95% interval {interval}, {PValue(difference.p).text}"


def _describe_power(difference: Difference, unit: Unit, noun: str) -> str:
    """Returns sentences on how large a difference the test could miss, and on how many clusters,
    such as images, would settle the observed difference."""
    count = f"{difference.clusters:,} {noun}"
    text = ""
    if difference.has_too_few_clusters:
        text = f"With {count}, the set is too small to show any difference."
    elif difference.detectable_difference is not None:
        size = unit.format_difference(difference.detectable_difference)
        text = f"With {count}, a difference under {size} could well be missed."
    if needed := difference.clusters_needed:
        text += f" If the difference seen here is real, about {needed:,} {noun} would settle it."
    return text.strip()
