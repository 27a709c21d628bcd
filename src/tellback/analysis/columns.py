"""Selects the scoreboard's columns for each task, as `--columns` names them."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from operator import itemgetter
from typing import NamedTuple

from tellback.analysis.baselines import find_submitted_system, list_baselines
from tellback.analysis.ranking import Ranking
from tellback.results.observed import Observed
from tellback.tasks.benchmark import TaskRun
from tellback.tasks.metrics import WORDS
from tellback.utils.errors import InputError, unknown_name_error
from tellback.utils.names import natural_sort_key

HEADLINE, DOMAINS, AVERAGE = "headline", "domains", "average"
_MAX_DOMAINS = 8


@dataclass(frozen=True)
class RankedColumn:
    """A scoreboard column with its ranking, before it is formatted."""

    runs: Sequence[TaskRun]
    name: str
    metric: str
    observed: Mapping[str, Observed]  # by checkpoint
    group: str | None = None  # if set, `name` is a label of this group
    label_count: int = 1  # how many labels that group has
    is_headline: bool = False
    is_control: bool = False
    is_baseline: bool = False  # it shows a control or another system, by the headline metric
    is_extra: bool = False  # it only comes along with a headline, and so is not averaged
    # After a race, these are shown in place of the scores that are ranked.
    whole_scores: Mapping[str, Observed] = field(default_factory=dict)

    @cached_property
    def ranking(self) -> Ranking:
        return Ranking.for_runs(
            self.runs, self.observed, self.label_count, is_control=self.is_control
        )

    @property
    def metric_key(self) -> tuple[str, str] | None:
        """The task's metric and filter that it shows. A baseline and `words` have none."""
        metric, _, filter_name = self.metric.partition(",")
        return (metric, filter_name) if filter_name and not self.is_baseline else None

    @property
    def _other_metric(self) -> str | None:
        """The metric of a group's column, unless it is the headline."""
        metric, _, filter_name = self.metric.partition(",")
        if self.group is None or (metric, filter_name) == self.runs[0].scored.headline:
            return None
        return format_metric(self.runs[0], metric, filter_name)

    @property
    def heading(self) -> str:
        return f"{self.name} {self._other_metric}" if self._other_metric else self.name

    @property
    def key(self) -> str:
        """A name that is unique among its task's columns, such as `f1.category=Count`."""
        if self.group is None:
            return self.name
        prefix = f"{self._other_metric}." if self._other_metric else ""
        return f"{prefix}{self.group}={self.name}"


def parse_column_choices(wanted: Sequence[str], runs: Sequence[TaskRun]) -> list[str]:
    """Splits `--columns` at commas, except before a filter's name and inside a label."""
    filters = {name for run in runs for name in run.definition.filters}
    choices: list[str] = []
    for entry in wanted:
        names, equals, label = entry.partition("=")
        for part in map(str.strip, names.split(",")):
            if choices and (part in filters or part.rpartition(".")[0] in filters):
                choices[-1] += f",{part}"
            elif part:
                choices.append(part)
        if equals and choices:
            choices[-1] += f"={label.strip()}"
    return choices


def choose_columns(
    kinds: Sequence[Sequence[TaskRun]], choices: Sequence[str]
) -> list[list[RankedColumn]]:
    """Returns the columns that these choices select for each group of runs. Raises an InputError
    if a choice other than `domains` matches no column."""
    selected: list[dict[str, RankedColumn]] = [{} for _ in kinds]
    for choice in choices:
        chosen = [_build_columns_with_whole_scores(runs, choice) for runs in kinds]
        if not any(chosen) and choice.rpartition(".")[2] != DOMAINS:
            raise _build_unknown_column_error(kinds, choice)
        for columns, new in zip(selected, chosen, strict=True):
            for column in new:
                first = columns.get(column.key, column)
                columns[column.key] = replace(first, is_extra=first.is_extra and column.is_extra)
    return [list(columns.values()) for columns in selected]


def _build_columns_with_whole_scores(runs: Sequence[TaskRun], choice: str) -> list[RankedColumn]:
    """Builds the columns of one choice, with the scores on all their items of those runs that show
    such a score although they are ranked on fewer."""
    columns = list(_build_columns(runs, choice))
    wholes = [
        run.whole.with_headline(*run.scored.headline) for run in runs if run.shows_whole_score
    ]
    if not wholes:
        return columns
    scores = {column.key: column.observed for column in _build_columns(wholes, choice)}
    return [replace(column, whole_scores=scores.get(column.key, {})) for column in columns]


def _build_unknown_column_error(kinds: Sequence[Sequence[TaskRun]], choice: str) -> InputError:
    """Builds the error for an unknown `--columns` entry, which lists the valid choices."""
    firsts, (name, _, label) = [runs[0] for runs in kinds], choice.partition("=")
    group = name.rpartition(".")[2]
    docs = (doc for runs in kinds for doc in runs[0].scored.docs)
    labels = {doc["groups"][group] for doc in docs if group in doc["groups"]}
    if label and labels and label not in labels:
        return unknown_name_error(group, label, labels)
    for run in firsts:
        selection = _parse_selection(run, _remove_task_prefix(run, choice))
        if selection and selection.group:
            return InputError(
                f"The column '{choice}' cannot be made, because {run.title} has no per-item values "
                f"of {selection.metric} to split by {selection.group}."
            )
    available = dict.fromkeys(
        f"{run.task if run.benchmark.choose_tasks else run.benchmark.name} has "
        + ", ".join(
            [HEADLINE, DOMAINS, *run.benchmark.list_summary_metrics(run.scored), *run.scored.groups]
        )
        for run in firsts
    )
    return InputError(f"Unknown column '{choice}'. In these runs, {'; '.join(available)}.")


def _remove_task_prefix(run: TaskRun, choice: str) -> str:
    """Returns the choice without a first part, such as `prism.` or `prism@mmstar.`, that names the
    run's task. If the choice is only that name, it stands for the headline."""
    tasks = {run.benchmark.name, run.benchmark.family, run.task}
    sets = filter(None, {run.set_name, run.other_set, run.record.data_set.name})
    names = [*(f"{task}@{name}" for name in sets for task in tasks), *tasks]
    prefixes = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    return re.sub(rf"^(?:{prefixes})(?:\.|$)", "", choice) or HEADLINE


class _Selection(NamedTuple):
    metric: str
    filter: str
    group: str | None = None
    label: str = ""  # if empty, every label of the group


def _parse_selection(run: TaskRun, name: str) -> _Selection | None:
    """Parses METRIC[,FILTER], GROUP[=LABEL] or METRIC[,FILTER].GROUP[=LABEL]. Returns None if the
    run has no such filter, or lacks the metric before a group."""
    scored, (head, _, label) = run.scored, name.partition("=")
    if head in scored.groups:
        return _Selection(*scored.headline, head, label)
    before, _, after = head.rpartition(".")
    group = after if after in scored.groups else None
    metric, _, filter_name = (before if group else name).partition(",")
    if filter_name not in ("", *scored.task.filters) or (group and metric not in scored.metrics):
        return None
    return _Selection(metric, filter_name or scored.headline[1], group, label)


def _build_columns(runs: Sequence[TaskRun], choice: str) -> Iterator[RankedColumn]:
    """Yields the columns that one entry of `--columns` selects for one task's runs."""
    first = runs[0]
    name = _remove_task_prefix(first, choice)
    if name == HEADLINE:
        for column in _build_headline_columns(runs):
            is_score = column.is_headline and not first.definition.control
            yield replace(column, is_extra=not is_score)
    elif name == WORDS.name and name not in first.scored.metrics:
        yield from _build_length_column(runs)
    elif name == DOMAINS:
        domains = first.benchmark.domains
        for domain in first.scored.groups[:1] if domains is None else domains:
            columns = _build_group_columns(runs, *first.scored.headline, domain)
            yield from columns if 1 < len(columns) <= _MAX_DOMAINS else []
    elif selection := _parse_selection(first, name):
        if selection.group is None:
            yield from _build_metric_column(runs, selection.metric, selection.filter)
            return
        for column in _build_group_columns(
            runs, selection.metric, selection.filter, selection.group
        ):
            if selection.label in ("", column.name):
                yield column


def format_metric(run: TaskRun, metric: str, filter_name: str) -> str:
    """Returns a metric's name, with its filter in brackets unless that is the headline's."""
    return metric if filter_name == run.scored.headline[1] else f"{metric} ({filter_name})"


def _build_metric_column(
    runs: Sequence[TaskRun], metric: str, filter_name: str
) -> Iterator[RankedColumn]:
    """Yields the column of one metric under one filter, if any run has the metric."""
    with_metric = (run for run in runs if metric in run.scored.metrics)
    if observed := {run.name: run.scored.observed(filter_name, metric) for run in with_metric}:
        yield RankedColumn(
            runs,
            format_metric(runs[0], metric, filter_name),
            f"{metric},{filter_name}",
            observed,
            is_headline=(metric, filter_name) == runs[0].scored.headline,
        )


def _build_headline_columns(runs: Sequence[TaskRun]) -> Iterator[RankedColumn]:
    """Yields the headline's column, then the benchmark's extra metrics, baselines and lengths."""
    system = find_submitted_system(runs)
    for column in _build_metric_column(runs, *runs[0].scored.headline):
        yield replace(column, is_headline=system is None)
    for name in dict.fromkeys(name for run in runs for name in run.benchmark.columns(run.scored)):
        yield from _build_metric_column(runs, name, runs[0].scored.headline[1])
    metric = ",".join(runs[0].scored.headline)
    baselines: dict[tuple[bool, str], dict[str, Observed]] = defaultdict(dict)
    for run in runs:
        for baseline in list_baselines(run):
            if baseline.observed and not baseline.is_separate_task:
                baselines[not baseline.is_ranked, baseline.label][run.name] = baseline.observed
    for is_control, label in sorted(baselines, key=itemgetter(0)):  # the controls come last
        observed = baselines[is_control, label]
        yield RankedColumn(
            runs,
            label,
            metric,
            observed,
            is_headline=label == system,
            is_control=is_control,
            is_baseline=True,
        )
    yield from _build_length_column(runs)


def _build_length_column(runs: Sequence[TaskRun]) -> Iterator[RankedColumn]:
    """Yields the column of mean caption lengths, if any run read captions."""
    if lengths := {run.name: run.caption_lengths for run in runs if run.caption_lengths}:
        yield RankedColumn(runs, WORDS.name, WORDS.name, lengths, is_control=True)


def _build_group_columns(
    runs: Sequence[TaskRun], metric: str, filter_name: str, group: str
) -> list[RankedColumn]:
    """Returns a column of the metric for each label of a group, such as `category`."""
    by_label: dict[str, dict[str, Observed]] = defaultdict(dict)
    for run in (run for run in runs if metric in run.scored.metrics):
        for label, observed in run.scored.observed(filter_name, metric).by_label(group).items():
            by_label[label][run.name] = observed
    return [
        RankedColumn(runs, label, f"{metric},{filter_name}", by_label[label], group, len(by_label))
        for label in sorted(by_label, key=natural_sort_key)
    ]
