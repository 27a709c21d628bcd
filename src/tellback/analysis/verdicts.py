"""The sentences that say who leads, and whether that lead is real."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import combinations
from typing import TypedDict

from tellback.analysis.baselines import find_submitted_system
from tellback.analysis.columns import Ranking, headline_ranking
from tellback.analysis.grouping import RankAgreement, across_levels
from tellback.analysis.lengths import cut_scores, leads_when_cut
from tellback.results import kinds
from tellback.results.notes import Note
from tellback.results.task_run import TaskRun
from tellback.tasks.metrics import SHARE
from tellback.utils.errors import first_few
from tellback.utils.render.cells import Interval, PValue, Unit
from tellback.utils.stats.intervals import Difference

_MOST_NAMED = 2


class Sentence(TypedDict):
    subject: str  # the task or benchmark that it is about
    text: str


class Verdict(TypedDict):
    verdict: str  # a line for each of `typed_verdict`
    typed_verdict: list[Sentence]


def verdict_of(sentences: Sequence[Sentence]) -> Verdict:
    return Verdict(verdict="\n".join(verdict_lines(sentences)), typed_verdict=list(sentences))


def add_sentences(result: Verdict, sentences: Sequence[Sentence]) -> None:
    result.update(verdict_of([*result["typed_verdict"], *sentences]))


def verdict_lines(sentences: Sequence[Sentence]) -> list[str]:
    return [f"{sentence['subject']}: {sentence['text']}" for sentence in sentences]


def standing(
    runs: Sequence[TaskRun], short: Mapping[str, str], mismatches: Sequence[Note]
) -> Sentence:
    """Says who leads among runs of one kind. `short` gives each checkpoint's short name."""
    ranking = headline_ranking(runs)
    leader = next((run for run in runs if [run.name] == ranking.ranked[:1]), runs[0])
    if not ranking.ranked:
        said = f"There is no {leader.scored.metric.name} on these items."
    elif len(ranking.ranked) == 1:
        said = _alone(leader, ranking, short)
    else:
        said = _against_the_rest(ranking, short, leader.clusters_are)
    system = find_submitted_system(runs)
    barred = [run.name for run in runs if not run.has_score]
    out = [run.name for run in runs if run.is_out_of_the_race]
    parts = [
        said,
        _at_equal_length(runs, ranking, short),
        f"The race stopped {_listed(out, short, 'and')} earlier." if out else "",
        f"{_listed(barred, short, 'and')} {'have' if barred[1:] else 'has'} no score."
        if barred
        else "",
        f"This goes by the system that `export` submits: {system}." if system else "",
        also_differing(runs, mismatches),
        leader.findings.verdict if leader.has_score else "",
    ]
    return Sentence(subject=leader.title, text=" ".join(filter(None, parts)))


def also_differing(runs: Sequence[TaskRun], mismatches: Sequence[Note] = ()) -> str:
    notes = (note for run in runs for note in run.beside_others)
    named = [note.facts["names"] for note in notes if note.kind == kinds.OTHER_SETTINGS.name]
    named = named or [note.facts["aspects"] for note in mismatches]
    return f"The runs also differ in {', '.join(map(str, dict.fromkeys(named)))}." if named else ""


def _alone(run: TaskRun, ranking: Ranking, short: Mapping[str, str]) -> str:
    score, chance, unit = ranking.observed[run.name].estimate, run.chance, ranking.unit
    interval = f" (95% interval {Interval(score.ci95, unit)})" if score.ci95 else ""
    guessing = "" if chance is None else f", where guessing would get {unit.amount(chance)}"
    end = " Lower is better." * (ranking.higher_is_better is False)
    return f"{short[run.name]} scores {unit.amount(score.value)}{interval}{guessing}.{end}"


def _against_the_rest(ranking: Ranking, short: Mapping[str, str], noun: str) -> str:
    unit, (first, second, *_) = ranking.unit, ranking.ranked
    score = unit.amount(ranking.observed[first].estimate.value)
    level = [*ranking.best[1:], *ranking.tied]
    if ranking.higher_is_better is None:
        return f"{short[first]} has the highest value, {score}; this metric has no better end."
    lead = ranking.leads[level[0] if level else second]
    direction = "" if ranking.higher_is_better else " (lower is better)"
    opening = f"{short[first]} leads with {score}{direction}"
    if len(ranking.best) > 1:
        opening = f"{_listed(ranking.best, short, 'and')} share the lead with {score}{direction}"
        behind = f", and cannot be told apart from {_listed(ranking.tied, short, 'or')}"
        return f"{opening}{behind * bool(ranking.tied)}. {_doubt(lead, unit, noun)}".strip()
    if lead.value is None or lead.p is None or not ranking.best:
        return f"{opening}, but that cannot be tested on these items."
    gap = unit.points(lead.value, signed=True)
    if not level:
        has_more = len(ranking.ranked) > 2 or bool(ranking.stopped)
        rest = "all the others" if has_more else short[second]
        nearest = f" against {short[second]}" * has_more
        return f"{opening}, clearly ahead of {rest} ({gap}{nearest}, {_evidence(lead, unit)})."
    nearest = f" against {short[level[0]]}" * (len(level) > 1)
    return (
        f"{opening}, but cannot be told apart from {_listed(level, short, 'or')} "
        f"({gap}{nearest}, {_evidence(lead, unit)}). {_doubt(lead, unit, noun)}"
    ).strip()


def pair_at_equal_length(a: TaskRun, b: TaskRun, tests: int) -> str:
    if a.task != b.task or not (cut_scores(a) and cut_scores(b)):
        return ""
    ranking = replace(headline_ranking([a, b]), least_tests=tests)
    return _at_equal_length([a, b], ranking, {run.name: run.name for run in (a, b)})


def _at_equal_length(runs: Sequence[TaskRun], ranking: Ranking, short: Mapping[str, str]) -> str:
    """Says whether a clear lead outlasts the option `word_limits`."""
    if not (leads := list(leads_when_cut(runs, ranking))):
        return ""
    lost = [lead for lead in leads if not lead.holds]
    lead = next(iter([lead for lead in lost if lead.is_gone] or lost or leads))
    alike = [other for other in lost if (other.words, other.is_gone) == (lead.words, lead.is_gone)]
    cut = f"ith each caption cut to {lead.words} words"
    opening = f"At equal length, w{cut}" if lead.is_equal else f"W{cut}"
    gap = ranking.unit.points(lead.difference.value, signed=True)
    nearest = f" against {short[lead.rival]}" * (len(alike or leads) > 1)
    evidence = f"({gap}{nearest}, {_evidence(lead.difference, ranking.unit)})"
    if not lost:
        unequal = "" if lead.is_equal else " The captions still differ in length there."
        return f"{opening}, it keeps its lead {evidence}.{unequal}"
    rivals = _listed([other.rival for other in alike], short, "and")
    state = "gone" if lead.is_gone else "no longer clear"
    return f"{opening}, its lead over {rivals} is {state} {evidence}."


def _listed(names: Sequence[str], short: Mapping[str, str], word: str) -> str:
    shown = [short[name] for name in names]
    shown = (
        shown
        if len(shown) <= _MOST_NAMED + 1
        else [*shown[:_MOST_NAMED], f"{len(shown) - _MOST_NAMED} others"]
    )
    return f" {word} ".join(filter(None, [", ".join(shown[:-1]), *shown[-1:]]))


def agreeing(agreement: RankAgreement, short: Mapping[str, str]) -> Sentence:
    return Sentence(subject=agreement["benchmark"], text=_agreement_text(agreement, short))


def _agreement_text(agreement: RankAgreement, short: Mapping[str, str]) -> str:
    levels = f"{agreement['factor']}s {agreement['a']} and {agreement['b']}"
    subject = f"The {levels}"
    count, swapped = agreement["checkpoints"], agreement["swapped"]
    if count < 2:
        return f"{subject} share fewer than two checkpoints, so there is no rank agreement."
    if agreement["kendall"] is None:
        return f"{subject} have no rank agreement, since one scores all the checkpoints alike."
    tau, rho = agreement["kendall"], agreement["spearman"]
    figures = f"rank agreement: Kendall's tau {tau:.2f}, Spearman {rho:.2f}"
    if not swapped:
        return f"{subject} swap none of the {count} checkpoints ({figures})."
    pairs = first_few((f"{short[a]} with {short[b]}" for a, b in swapped), 3)
    return f"{subject} rank the {count} checkpoints differently ({figures}). They swap {pairs}."


def effects(runs: Sequence[TaskRun], short: Mapping[str, str]) -> Iterator[Sentence]:
    """Says how the factor changes the score, for tasks with one checkpoint and so no ranking."""
    for task_runs in across_levels(runs):
        if len({run.name for run in task_runs}) == 1:
            pairs = list(combinations(task_runs, 2))
            for a, b in pairs:
                unit = headline_ranking([a]).unit
                gap = b.scored.observed().minus(a.scored.observed(), len(pairs))
                yield Sentence(
                    subject=a.benchmark.family,
                    text=f"For {short[a.name]}, the {b.level} minus the {a.level} is "
                    f"{unit.points(gap.value)} ({_evidence(gap, unit)}).",
                )


def pair_text(a: TaskRun, b: TaskRun, difference: Difference) -> str:
    """Says which of the two is better. `difference` is b − a."""
    higher_is_better = a.scored.metric.higher_is_better
    if difference.p is None or difference.value is None:
        return f"{a.name} and {b.name} cannot be tested on these items."
    if difference.is_clear:
        first, second = (b, a) if (difference.value > 0) != (higher_is_better is False) else (a, b)
        relation = "scores higher" if higher_is_better is None else "is better"
        return f"{first.name} {relation} than {second.name} ({PValue(difference.p).text})."
    doubt = _doubt(difference, Unit.of(a.scored.limits == SHARE), a.clusters_are)
    return f"no clear difference between {a.name} and {b.name}. {doubt}".strip()


def _evidence(difference: Difference, unit: Unit) -> str:
    if difference.p is None:
        return "which cannot be tested on these items"
    interval = Interval(difference.ci95, unit, signed=True)
    return f"95% interval {interval}, {PValue(difference.p).text}"


def _doubt(difference: Difference, unit: Unit, noun: str) -> str:
    """Says how large a true difference the test could have missed, and what would settle it."""
    count = f"{difference.clusters:,} {noun}"
    said = ""
    if difference.is_too_small:
        said = f"With {count}, the set is too small to show any difference."
    elif difference.detectable is not None:
        size = unit.points(difference.detectable)
        said = f"With {count}, a difference under {size} could well be missed."
    if needed := difference.needed:
        said += f" If the difference seen here is real, about {needed:,} {noun} would settle it."
    return said.strip()
