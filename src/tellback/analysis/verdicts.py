"""Writes the verdicts, which say which checkpoint leads and whether the lead is significant.

A verdict is one short sentence, with its figures and caveats in brackets.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from typing import TypedDict

from tellback.analysis.average import TITLE, AverageColumn
from tellback.analysis.baselines import find_submitted_system
from tellback.analysis.columns import RankedColumn
from tellback.analysis.grouping import RankAgreement, group_across_levels
from tellback.analysis.lengths import compute_truncated_leads, get_truncated_scores
from tellback.analysis.ranking import Rankable, Ranking, rank_by_headline
from tellback.results import kinds
from tellback.results.notes import Note
from tellback.tasks.benchmark import TaskRun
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


@dataclass(frozen=True)
class _Claim:
    """A verdict before it is formatted."""

    statement: str
    details: Sequence[str] = ()  # the figures and caveats for the brackets

    def format(self, *caveats: str) -> str:
        details = "; ".join(filter(None, [*self.details, *caveats]))
        return f"{self.statement} ({details})." if details else f"{self.statement}."


def describe_columns(
    columns: Sequence[RankedColumn], short_names: Mapping[str, str], mismatches: Sequence[Note]
) -> list[Sentence]:
    """Returns the verdicts under one task's columns. If the headline is not among the columns,
    each verdict names the score that it is about."""
    runs = columns[0].runs
    if any(column.is_headline for column in columns):
        return list(describe_standing(runs, short_names, mismatches))
    # A verdict for each of a group's many labels would bury the table.
    label_counts = Counter(column.group for column in columns)
    sentences = [
        _describe_column(column, short_names, mismatches)
        for column in columns
        if not column.is_control and (column.group is None or label_counts[column.group] == 1)
    ]
    if sentences:
        return sentences
    overall, *others = describe_standing(runs, short_names, mismatches)
    overall["subject"] += f", overall {runs[0].scored.metric.name}"
    return [overall, *others]


def _describe_column(
    column: RankedColumn, short_names: Mapping[str, str], mismatches: Sequence[Note]
) -> Sentence:
    """Returns the verdict on a column that is not its task's headline."""
    first = column.runs[0]
    claim = _describe_ranking(column.ranking, short_names, first.clusters_are)
    stopped = _describe_stopped(column.ranking, short_names)
    text = claim.format(stopped, describe_other_differences(column.runs, mismatches))
    return Sentence(subject=f"{first.title}, {column.heading}", text=text)


def _describe_ranking(ranking: Ranking, short_names: Mapping[str, str], noun: str) -> _Claim:
    """States the only score in a column, or else who leads."""
    if not ranking.ranked:
        return _Claim("No checkpoint can be ranked")
    if len(ranking.ranked) == 1:
        return _describe_single_score(ranking, short_names)
    return _describe_lead(ranking, short_names, noun)


def describe_standing(
    runs: Sequence[TaskRun], short_names: Mapping[str, str], mismatches: Sequence[Note]
) -> Iterator[Sentence]:
    """Yields the verdict on which of one task's runs leads, and then any verdicts on its lead with
    shortened captions and on the benchmark's own findings."""
    ranking = rank_by_headline(runs)
    leader = next((run for run in runs if [run.name] == ranking.ranked[:1]), runs[0])
    if not ranking.ranked:
        claim = _Claim(f"There is no {leader.scored.metric.name} on these items")
    elif len(ranking.ranked) == 1:
        claim = _describe_single_score(ranking, short_names, leader.chance)
    else:
        claim = _describe_lead(ranking, short_names, leader.clusters_are)
    caveats = [_describe_stopped(ranking, short_names)]
    if unscored := [run.name for run in runs if not run.has_score]:
        caveats.append(f"no score for {_join_names(unscored, short_names, 'and')}")
    caveats.append(describe_other_differences(runs, mismatches))
    subject = ", ".join(filter(None, [leader.title, find_submitted_system(runs)]))
    yield Sentence(subject=subject, text=claim.format(*caveats))
    if truncated := _describe_truncated_lead(runs, ranking, short_names):
        yield Sentence(subject=leader.title, text=truncated)
    if leader.has_score and leader.findings.verdict:
        yield Sentence(subject=leader.title, text=leader.findings.verdict)


def describe_average(
    average: AverageColumn, short_names: Mapping[str, str], mismatches: Sequence[Note]
) -> Sentence:
    """Returns the verdict on the average: which run leads, and which have no average."""
    ranking = average.ranking
    claim = _describe_ranking(ranking, short_names, average.clusters_are)
    caveats = [_describe_stopped(ranking, short_names)]
    if lacking := [name for name in short_names if name not in average.scores]:
        caveats.append(f"a column is missing for {_join_names(lacking, short_names, 'and')}")
    caveats.append(describe_other_differences(average.runs, mismatches))
    return Sentence(subject=TITLE, text=claim.format(*caveats))


def _describe_stopped(ranking: Ranking, short_names: Mapping[str, str]) -> str:
    """Returns a clause that names the checkpoints that a race stopped, or ""."""
    stopped = [name for name in ranking.observed if name in ranking.stopped]
    return f"the race stopped {_join_names(stopped, short_names, 'and')}" if stopped else ""


def describe_other_differences(runs: Sequence[TaskRun], mismatches: Sequence[Note] = ()) -> str:
    """Returns a clause that names the settings or aspects in which the runs differ, or ""."""
    notes = (note for run in runs for note in run.beside_others)
    aspects = [note.facts["names"] for note in notes if note.kind == kinds.OTHER_SETTINGS.name]
    aspects = aspects or [note.facts["aspects"] for note in mismatches]
    text = ", ".join(map(str, dict.fromkeys(aspects)))
    return f"the runs also differ in {text}" if aspects else ""


def _describe_single_score(
    ranking: Ranking, short_names: Mapping[str, str], chance: float | None = None
) -> _Claim:
    """States the only ranked score, with its interval and the score by chance."""
    name, unit = ranking.ranked[0], ranking.unit
    score, details = ranking.observed[name].estimate, []
    if score.ci95:
        details.append(f"95% interval {Interval(score.ci95, unit)}")
    if chance is not None:
        details.append(f"chance {unit.format_value(chance)}")
    if ranking.higher_is_better is False:
        details.append("lower is better")
    return _Claim(f"{short_names[name]} scores {unit.format_value(score.value)}", details)


def _describe_lead(ranking: Ranking, short_names: Mapping[str, str], noun: str) -> _Claim:
    """States who leads, and whether the lead is significant. `noun` names the clusters, such as
    "images"."""
    unit, (first, second, *_) = ranking.unit, ranking.ranked
    leader, score = short_names[first], unit.format_value(ranking.observed[first].estimate.value)
    if ranking.higher_is_better is None:
        return _Claim(f"{leader} has the highest value", [score, "neither end is better"])
    if not ranking.higher_is_better:
        score += ", lower is better"
    untested = [name for name, lead in ranking.leads.items() if lead.p is None]
    nearest = [*ranking.best[1:], *ranking.tied, *untested, second][0]
    lead = ranking.leads[nearest]
    tied = _join_names(ranking.tied, short_names, "or")
    if len(ranking.best) > 1:
        statement = f"{_join_names(ranking.best, short_names, 'and')} share the lead"
        if tied:
            statement += f", and cannot be told apart from {tied}"
        return _Claim(statement, [score, _describe_power(lead, noun)])
    if lead.value is None or lead.p is None or not ranking.best:
        return _Claim(f"{leader} leads, but the lead cannot be tested", [score])
    if tied:
        evidence = _format_lead(lead, unit, short_names[nearest] if len(ranking.tied) > 1 else None)
        details = [score, evidence, _describe_power(lead, noun)]
        return _Claim(f"{leader} leads, but cannot be told apart from {tied}", details)
    if len(ranking.ranked) > 2 or ranking.stopped:
        evidence = _format_lead(lead, unit, short_names[nearest])
        return _Claim(f"{leader} is clearly ahead of all the others", [score, evidence])
    evidence = _format_lead(lead, unit, None)
    return _Claim(f"{leader} is clearly ahead of {short_names[nearest]}", [score, evidence])


def _format_lead(lead: Difference, unit: Unit, rival: str | None) -> str:
    """Formats a lead, with the rival if given, the interval and the p-value."""
    against = "" if rival is None else f" against {rival}"
    return f"{unit.format_difference(lead.value, signed=True)}{against}, {_format_test(lead, unit)}"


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
    rival = short_names[lead.rival] if len(similar or leads) > 1 else None
    details = [
        f"captions cut to {lead.word_limit} words",
        _format_lead(lead.difference, ranking.unit, rival),
    ]
    opening = "At equal length" if lead.is_equal_length else "With shorter but unequal captions"
    leader = short_names[ranking.ranked[0]]
    if not lost:
        return _Claim(f"{opening}, {leader} keeps its lead", details).format()
    rivals = _join_names([other.rival for other in similar], short_names, "and")
    state = "gone" if lead.is_gone else "no longer clear"
    return _Claim(f"{opening}, the lead of {leader} over {rivals} is {state}", details).format()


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
    details = f"{figures}; they swap {pairs}"
    return f"{subject} rank the {count} checkpoints differently ({details})."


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


def describe_pair(
    a: str, b: str, difference: Difference, score: Rankable, noun: str, caveat: str
) -> str:
    """Returns a sentence on which of two checkpoints is better. `difference` is b − a, `score` is
    either one's score, and `noun` names the clusters."""
    higher_is_better = score.metric.higher_is_better
    if difference.p is None or difference.value is None:
        return _Claim(f"{a} and {b} cannot be tested on these items").format(caveat)
    p_value = PValue(difference.p).text
    if difference.is_significant:
        b_wins = difference.value <= 0 if higher_is_better is False else difference.value > 0
        first, second = (b, a) if b_wins else (a, b)
        relation = "scores higher" if higher_is_better is None else "is better"
        return _Claim(f"{first} {relation} than {second}", [p_value]).format(caveat)
    details = [p_value, _describe_power(difference, noun)]
    return _Claim(f"no clear difference between {a} and {b}", details).format(caveat)


def _format_test(difference: Difference, unit: Unit) -> str:
    """Formats a difference's 95% interval and p-value."""
    if difference.p is None:
        return "which cannot be tested on these items"
    interval = Interval(difference.ci95, unit, signed=True)
    return f"95% interval {interval}, {PValue(difference.p).text}"


def _describe_power(difference: Difference, noun: str) -> str:
    """Returns a clause on how many clusters, such as images, would settle a difference that is not
    significant, assuming that the observed difference is the true one."""
    if needed := difference.clusters_needed:
        return f"about {needed:,} {noun} would settle it"
    if difference.has_too_few_clusters:
        return f"{difference.clusters:,} {noun} are too few to show any difference"
    return ""
