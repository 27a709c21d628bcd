"""The controls and other systems that are shown next to a run's headline score.

Control stages, `Findings.systems`, `Findings.controls`, `Benchmark.controls` and
`Benchmark.chance` all become `Baseline` records here. The table, `compare`, `items` and the
report draw those records, whatever their source.
"""

from collections.abc import Sequence

from tellback.results import migration
from tellback.results.controls import Baseline
from tellback.results.observed import Observed
from tellback.tasks.benchmark import Section, TaskRun


def list_baselines(run: TaskRun) -> list[Baseline]:
    """Returns the baselines from the run's findings and control stages, the ranked ones first.
    A run without a score has none."""
    if not run.has_score:
        return []
    systems, controls = run.findings.systems, run.findings.controls
    baselines = [
        *(Baseline(label, observed, is_ranked=True) for label, observed in systems.items()),
        *(Baseline(label, observed) for label, observed in controls.items()),
        *run.controls,
    ]
    return sorted(baselines, key=lambda baseline: not baseline.is_ranked)


def list_fixed_baselines(section: Section) -> list[Baseline]:
    """Returns the single values that apply to all of a task's runs, such as chance."""
    first = section.runs[0]
    values = {
        **first.benchmark.controls(section),
        **migration.read_old_blind_score(first.record),
        "chance": first.chance,
    }
    return [
        Baseline(label, fixed_value=value) for label, value in values.items() if value is not None
    ]


def find_submitted_system(runs: Sequence[TaskRun]) -> str | None:
    """Returns the label of the system that `export` submits in place of the raw replies, if every
    run with a score has that system. The runs are then ranked by it."""
    labels = {run.findings.submitted for run in runs if run.has_score}
    return labels.pop() if len(labels) == 1 else None


def get_ranked_scores(run: TaskRun, system: str | None, filter_name: str | None = None) -> Observed:
    """Returns the per-item scores by which a run is ranked: those of `system`, if one is given,
    and otherwise those of the headline metric."""
    if system and run.has_score:
        return run.findings.systems[system]
    return run.scored.observed(filter_name)
