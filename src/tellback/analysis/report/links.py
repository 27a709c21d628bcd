"""Ties each number in the report to the items that it was computed from.

The item browser has a list of items for each named score of each run, such as `acc`, `50 words` or
`calibrated`. A link names the run, the score, and any further filters.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from urllib.parse import urlencode

from tellback.analysis.baselines import list_baselines
from tellback.analysis.columns import RankedColumn, format_metric
from tellback.results.observed import Observed
from tellback.results.scored import Scored
from tellback.tasks.benchmark import TaskRun
from tellback.utils.plots import Link

# In place of a score's name, this selects all of a run's items, including unscored ones.
ALL_ITEMS = ""


@dataclass(frozen=True)
class ItemScores:
    """One run's per-item values of one score."""

    observed: Observed
    scored: Scored | None  # the replies; None if the browser should show only the values


ScoresByName = Mapping[str, Mapping[str, ItemScores]]  # by run, and then by the score's name


def get_displayed_run(run: TaskRun) -> TaskRun:
    """Returns the run, limited to the items behind the score that the table displays.

    Runs are ranked on the items that they share. A run that was completed after a race has more
    items than those, and the table displays its score on all of them.
    """
    return run.replace(given_scored=run.whole.scored) if run.shows_whole_score else run


def get_displayed_score_name(run: TaskRun) -> str:
    """Returns the name of the score that a run's headline cell links to."""
    name = run.scored.metric.name
    return _format_whole_run_name(name) if run.scored.observed().is_untested else name


def _format_whole_run_name(name: str) -> str:
    """Returns the name of an untested score, which is never restricted to the shared items."""
    return f"{name} on the whole run"


def get_ranked_score_name(runs: Sequence[TaskRun]) -> str:
    """Returns the name of the headline score on the items on which these runs are compared."""
    name = runs[0].scored.metric.name
    return f"{name} on the shared items" if any(run.shows_whole_score for run in runs) else name


def collect_item_scores(runs: Sequence[TaskRun], columns: Sequence[RankedColumn]) -> ScoresByName:
    """Returns every score of one task's runs that the report links to."""
    metrics = [column.metric_key for column in columns if column.metric_key]
    scores = {run.name: _collect_run_scores(run, metrics) for run in runs}
    for run in runs:
        ranked = ItemScores(run.scored.observed(), run.whole.scored)
        scores[run.name].setdefault(get_ranked_score_name(runs), ranked)
    return scores


def _collect_run_scores(run: TaskRun, metrics: Sequence[tuple[str, str]]) -> dict[str, ItemScores]:
    """Returns a run's headline, these (metric, filter) pairs and its baselines, by name."""
    whole, displayed = run.whole.scored, get_displayed_run(run)
    scores = {ALL_ITEMS: ItemScores(whole.observed(), whole)}
    for metric, filter_name in dict.fromkeys([whole.headline, *metrics]):
        if metric in whole.metrics:
            replies = whole
            if filter_name != whole.headline[1]:
                replies = whole.with_headline(whole.metric.name, filter_name)
            observed = displayed.scored.observed(filter_name, metric)
            name = format_metric(run, metric, filter_name)
            scores[name] = ItemScores(observed, replies)
            if observed.is_untested:
                of_whole_run = whole.observed(filter_name, metric)
                scores[_format_whole_run_name(name)] = ItemScores(of_whole_run, replies)
    for baseline in list_baselines(displayed):
        if baseline.observed and not baseline.is_separate_task:
            scores[baseline.label] = ItemScores(baseline.observed, baseline.scored)
    return scores


def list_hidden_groups(run: TaskRun, *, shows_data: bool) -> Sequence[str]:
    """Returns the groups by which the item browser cannot filter."""
    return run.benchmark.items.hidden_groups if shows_data else run.scored.groups


def link_cell(column: RankedColumn, name: str, *, shows_data: bool) -> Link | None:
    """Returns the link of one run's cell in the main table. A cell has none if it has no value, or
    if the browser cannot list its items, as for the captions' lengths."""
    run, observed = column.runs[0], column.whole_scores.get(name, column.observed.get(name))
    if observed is None or observed.estimate.value is None:
        return None
    if column.group in list_hidden_groups(run, shows_data=shows_data):
        return None
    groups = {column.group: column.name} if column.group else {}
    if column.metric_key:
        score = format_metric(run, *column.metric_key)
        return Link(
            name, groups, score=_format_whole_run_name(score) if observed.is_untested else score
        )
    return Link(name, groups, score=column.name) if column.is_baseline else None


def build_items_url(section: str, link: Link, default_score: str = ALL_ITEMS) -> str:
    """Returns the URL fragment that opens the item browser with this link's filters."""
    view = {
        "at": "items",
        "task": section,
        "a": link.run,
        "score": default_score if link.score is None else link.score,
        "verdict": link.verdict,
        "item": link.item,
        "b": link.rival,
        "disagree": link.comparison,
        "cause": link.cause,
    }
    view |= {f"group.{group}": label for group, label in link.groups.items()}
    return "#" + urlencode({name: value for name, value in view.items() if value}, errors="replace")
