"""One sentence for each benchmark: who leads, and whether that is real."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations

from more_itertools import map_reduce

from tellback.analysis.factors import Agreement, across_levels
from tellback.analysis.scoreboard.columns import Field, headline_of
from tellback.analysis.scoreboard.ranking import Ranking
from tellback.analysis.units import Units
from tellback.results.task_run import TaskRun
from tellback.utils.errors import first_few

_MOST_NAMED = 2


def standing(runs: Field, short: Mapping[str, str]) -> str:
    ranking = headline_of(runs)
    leader = next((run for run in runs if [run.name] == ranking.ranked[:1]), runs[0])
    if not ranking.ranked:
        said = f"There is no {leader.scored.metric.name} on these items."
    elif len(ranking.ranked) == 1:
        said = _alone(leader, Units(ranking.is_share), short)
    else:
        said = _against_the_rest(ranking, short, leader.benchmark.clusters_are)
    return f"{leader.title}: {said} {leader.findings.verdict}".strip()


def _alone(run: TaskRun, units: Units, short: Mapping[str, str]) -> str:
    score, chance = run.scored.score(), run.chance
    interval = f" (95% interval {units.span(score.ci95)})" if score.ci95 else ""
    guessing = "" if chance is None else f", where guessing would get {units.score(chance)}"
    return f"{short[run.name]} scores {units.score(score.value)}{interval}{guessing}."


def _against_the_rest(ranking: Ranking, short: Mapping[str, str], noun: str) -> str:
    units, (first, second, *_) = Units(ranking.is_share), ranking.ranked
    score = units.score(ranking.observed[first].estimate.value)
    level = [*ranking.best[1:], *ranking.tied]
    if ranking.higher_is_better is None:
        return f"{short[first]} has the highest value, {score}; this metric has no better end."
    lead = ranking.leads[level[0] if level else second]
    direction = "" if ranking.higher_is_better else " (lower is better)"
    opening = f"{short[first]} leads with {score}{direction}"
    if len(ranking.best) > 1:
        opening = f"{_listed(ranking.best, short, 'and')} share the lead with {score}{direction}"
        behind = f", and cannot be told apart from {_listed(ranking.tied, short, 'or')}"
        return f"{opening}{behind * bool(ranking.tied)}. {units.doubt(lead, noun)}".strip()
    if lead.value is None or lead.p is None:
        return f"{opening}, but that cannot be tested on these items."
    gap = f"{units.number(lead.value, '+')}{' points' * units.is_share}"
    if not level:
        rest = "all the others" if len(ranking.ranked) > 2 else short[second]
        nearest = f" against {short[second]}" * (len(ranking.ranked) > 2)
        return f"{opening}, clearly ahead of {rest} ({gap}{nearest}, {units.evidence(lead)})."
    nearest = f" against {short[level[0]]}" * (len(level) > 1)
    return (
        f"{opening}, but cannot be told apart from {_listed(level, short, 'or')} "
        f"({gap}{nearest}, {units.evidence(lead)}). {units.doubt(lead, noun)}"
    ).strip()


def _listed(names: Sequence[str], short: Mapping[str, str], word: str) -> str:
    shown = [short[name] for name in names]
    shown = (
        shown
        if len(shown) <= _MOST_NAMED + 1
        else [*shown[:_MOST_NAMED], f"{len(shown) - _MOST_NAMED} others"]
    )
    return f" {word} ".join(filter(None, [", ".join(shown[:-1]), *shown[-1:]]))


def agreeing(agreement: Agreement, short: Mapping[str, str]) -> str:
    levels = f"{agreement['factor']}s {agreement['a']} and {agreement['b']}"
    subject = f"{agreement['benchmark']}: The {levels}"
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


def effects(runs: Sequence[TaskRun], short: Mapping[str, str]) -> Iterator[str]:
    """With one checkpoint, what the factor does to its score is the whole question."""
    for own in across_levels(runs):
        if len(map_reduce(own, lambda run: run.name)) == 1:
            pairs = list(combinations(own, 2))
            for a, b in pairs:
                units = Units(headline_of([a]).is_share)
                gap = b.scored.observed().minus(a.scored.observed(), len(pairs))
                yield (
                    f"{a.benchmark.family}: For {short[a.name]}, the {b.level} minus the {a.level} "
                    f"is {units.points(gap.value)} ({units.evidence(gap)})."
                )
