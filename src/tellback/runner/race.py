"""`--race`: ever larger samples, for only those checkpoints that could still be the best.

The rounds cache replies and save no results. A race that is run again therefore goes through the
same rounds from its cache, and comes to the same end.
"""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from more_itertools import map_reduce

from tellback.analysis.contest import Contest, compute_round_sizes
from tellback.models.backends.vllm_sharing import runs_on_vllm
from tellback.results import kinds
from tellback.results.observed import Observed
from tellback.results.record import RaceEntry
from tellback.runner.cache import Pace
from tellback.runner.evaluation import Evaluation, Outcome
from tellback.runner.pipeline import describe_failure, run_pipeline
from tellback.runner.plan import CommandPlan, Plan
from tellback.runner.progress import Progress, Work, estimate_seconds
from tellback.runner.saving import record_attempt
from tellback.stage import Stage
from tellback.tasks.definition import ROLES, Role
from tellback.utils.errors import InputError, join_few

logger = logging.getLogger(__name__)


class ContestKey(NamedTuple):
    """A contest is held for each first stage, whose sample all the stages after it share."""

    plan: str  # its title
    first_stage: str  # its label


def validate_race(command: CommandPlan) -> None:
    """Raises unless there are several checkpoints, and every task has a score to rank them by."""
    if len(command.plans) < 2:
        raise InputError(
            "--race compares several checkpoints. Repeat --model_args or --captions, or give a "
            "pattern such as 'pretrained=out/checkpoint-*'."
        )
    for plan in dict.fromkeys(plan for plans in command.plans.values() for plan in plans):
        for stage in (stage for stage in plan.stages if stage.label in plan.wanted):
            metrics = stage.task.build_metrics(stage.docs)
            headline, _ = stage.task.choose_headline(list(metrics))
            if not stage.task.is_scored or metrics[headline].higher_is_better is None:
                raise InputError(
                    f"{stage.task.name} has no score by which one checkpoint could be better than "
                    "another. Leave out that task, or --race."
                )


def _get_name(evaluation: Evaluation) -> str:
    """Returns the name of the evaluation's checkpoint."""
    return str(evaluation.runner.checkpoint.name)


def _limit_evaluation(evaluation: Evaluation, limits: Mapping[str, int]) -> Evaluation:
    """Returns an unsaved evaluation of the chains that begin with these labels, each on a sample
    of that size. Controls decide nothing, so they are left out."""
    plan = evaluation.plan.with_limits(limits)
    stages = plan.list_stages_for(evaluation.runner.checkpoint.spec)
    return Evaluation(evaluation.runner, plan, [stage for stage in stages if not stage.control_of])


class Race:
    def __init__(self, entrants: Sequence[Evaluation], progress: Progress) -> None:
        """Sets up an elimination contest among the checkpoints for each benchmark and data set."""
        self._entrants, self._progress = list(entrants), progress
        self._start_contests()

    def run(self) -> tuple[list[Evaluation], list[Outcome]]:
        """Runs all the rounds. Returns each evaluation limited to the sample that it reached, and
        the outcomes of those that failed."""
        failures: list[Outcome] = []
        while running := self.plan_round():
            self._show_round(running)
            work_ahead = partial(self._work_ahead, running)
            outcomes = dict(
                zip(running, run_pipeline([*running.values()], work_ahead), strict=True)
            )
            if failed := [entrant for entrant, outcome in outcomes.items() if outcome.error]:
                for entrant in failed:
                    failures.append(outcome := outcomes[entrant])
                    assert outcome.error
                    record_attempt(entrant, error=describe_failure(outcome.error))
                self._entrants = [entrant for entrant in self._entrants if entrant not in failed]
                self._start_contests()  # whoever a failed checkpoint had beaten gets another chance
            else:
                self._judge_round(outcomes.values())
        self._progress.heading = ""
        self._progress.may_end_early = False
        self._progress.request_counts = {}
        return [self._limit_to_final_sample(entrant) for entrant in self._entrants], failures

    def _start_contests(self) -> None:
        """Begins a contest among the entrants for each benchmark, data set and first stage."""
        firsts = [(e, stage) for e in self._entrants for stage in e.plan.first_stages]
        by_key = map_reduce(firsts, lambda pair: ContestKey(pair[0].plan.title, pair[1].label))
        self._contests = {}
        for key, pairs in by_key.items():
            names = [_get_name(entrant) for entrant, _ in pairs]
            smallest = min(stage.count or stage.total for _, stage in pairs)
            self._contests[key] = Contest(names, compute_round_sizes(smallest))

    def plan_round(self, ahead: int = 0) -> dict[Evaluation, Evaluation]:
        """Maps each entrant that is still running to its evaluation on the next round's sample, or
        on that of so many rounds `ahead` of the next."""
        running = {}
        for entrant in self._entrants:
            limits = {}
            for stage in entrant.plan.first_stages:
                contest = self._contests[ContestKey(entrant.plan.title, stage.label)]
                if _get_name(entrant) in contest.list_remaining(contest.entrants):
                    number = min(contest.next_round + ahead, len(contest.sizes) - 1)
                    limits[stage.label] = contest.sizes[number]
            if limits:
                running[entrant] = _limit_evaluation(entrant, limits)
        return running

    @property
    def _round_count(self) -> int:
        """The number of rounds in the longest contest."""
        return max(len(contest.sizes) for contest in self._contests.values())

    def _show_round(self, running: Iterable[Evaluation]) -> None:
        """Tells the progress display the round, and the most requests that could be left."""
        progress = self._progress
        number = 1 + max(contest.next_round for contest in self._contests.values())
        progress.heading, progress.may_end_early = f"round {number} of {self._round_count}", True
        progress.checkpoints = list(dict.fromkeys(map(_get_name, running)))
        progress.request_counts = _count_requests(self.plan_round(self._round_count).values())

    def _work_ahead(
        self, running: Mapping[Evaluation, Evaluation], role: Role, outcomes: Sequence[Outcome]
    ) -> None:
        """Has a checkpoint that is loaded answer later rounds too, if that takes less time than
        loading it and its share of the reader again. This never changes the verdict."""
        runner, paces = outcomes[0].evaluation.runner, self._progress.paces
        if role != "model" or role not in runner.models or not runner.models[role].spec.has_files:
            return
        usages = (stage.scored.usage for outcome in outcomes for stage in outcome.answered.values())
        if any(outcome.error for outcome in outcomes) or not any(u and u.sent for u in usages):
            return
        loads = dict.fromkeys(ROLES, 0.0)
        for stage in (stage for outcome in outcomes for stage in outcome.evaluation.stages):
            pace = paces.get(stage.cache_name, Pace())
            # A vLLM engine stays alive, so returning to a model does not cost another start.
            is_kept = runs_on_vllm(runner.get_model(stage).spec)
            seconds = pace.reload_seconds if is_kept else pace.load_seconds
            loads[stage.task.answered_by] = max(loads[stage.task.answered_by], seconds)
        rivals = len({entrant.runner for entrant in running})
        spare = loads["model"] + (loads["reader"] + loads["checker"]) / rivals

        choices = []
        for ahead in range(self._round_count):
            later = [each for each in self.plan_round(ahead).values() if each.runner is runner]
            choices.append([replace(each, stages=each.list_stages("model")) for each in later])
        costs = [estimate_seconds(_count_requests(choice), paces)[0] for choice in choices]
        furthest = max(ahead for ahead, cost in enumerate(costs) if cost - costs[0] <= spare)
        if _count_requests(choices[furthest]) != _count_requests(choices[0]):
            run_pipeline(choices[furthest])  # a failure shows again when its round comes

    def _judge_round(self, outcomes: Iterable[Outcome]) -> None:
        """Gives each contest the round's headline scores, and logs which checkpoints it stops."""
        observed: dict[ContestKey, dict[str, dict[str, Observed]]] = {}
        units: dict[ContestKey, str] = {}
        for outcome in outcomes:
            plan = outcome.evaluation.plan
            for label in plan.wanted:
                first, answered = plan.find_first_stage(label), outcome.answered[label]
                key = ContestKey(plan.title, first.label)
                by_name = observed.setdefault(key, {}).setdefault(answered.stage.title, {})
                by_name[_get_name(outcome.evaluation)] = answered.scored.observed()
                units[key] = first.unit
        for key, by_task in observed.items():
            contest, names = self._contests[key], list(next(iter(by_task.values())))
            contest.record_round(by_task)
            news = f"none of the {len(names)} is clearly behind"
            if stopped := [name for name in names if contest.get_defeats(name)]:
                left = len(names) - len(stopped)
                news = f"{join_few(stopped)} fell clearly behind, which leaves {left} in the race"
            size = contest.reached[names[0]]
            logger.info("%s on %d %s: %s.", ", ".join(by_task), size, units[key], news)

    def _limit_to_final_sample(self, entrant: Evaluation) -> Evaluation:
        """Returns the entrant with each chain limited to the sample that it reached."""
        firsts = [self._record_standing(entrant, stage) for stage in entrant.plan.first_stages]
        plan: Plan = entrant.plan.with_first_stages(firsts)
        stages = plan.list_stages_for(entrant.runner.checkpoint.spec)
        return replace(entrant, plan=plan, stages=stages)

    def _record_standing(self, entrant: Evaluation, first: Stage) -> Stage:
        """Returns a first stage with the limit, the record and the note of how its race ended. A
        checkpoint whose replies to the final round are all cached is not cut short."""
        contest = self._contests[ContestKey(entrant.plan.title, first.label)]
        name = _get_name(entrant)
        count, final = contest.reached[name], contest.sizes[-1]
        specs = {_get_name(other): other.runner.checkpoint.spec for other in self._entrants}
        tasks = {stage.title: stage.task.name for stage in entrant.plan.stages}
        defeats = {}
        for title, defeat in contest.get_defeats(name).items():
            rival = specs[defeat.leader]
            defeats[tasks[title]] = defeat.replace(leader_model=rival.identity if rival else None)
        is_short = count < final and not _is_cached(
            _limit_evaluation(entrant, {first.label: final})
        )
        if is_short:
            kind = kinds.RACE_STOPPED if defeats else kinds.RACE_WON
        else:
            kind, count = kinds.RACE_FINISHED, final
        entry = RaceEntry(tests=contest.tests, is_short=is_short, defeats=defeats)
        entry = entry.for_task(next(iter(defeats), first.task.name))
        note = kind(count=count, total=first.total, unit=first.unit, leader=entry.behind)
        return replace(first, limit=count, race=(entry, note))


def _count_requests(evaluations: Iterable[Evaluation]) -> dict[Work, int]:
    """Counts the model requests of each stage of these evaluations."""
    counts: dict[Work, int] = {}
    for evaluation in evaluations:
        counts |= evaluation.runner.count_requests(evaluation.stages)
    return counts


def _is_cached(evaluation: Evaluation) -> bool:
    """Returns whether the reply cache has every reply of the evaluation."""
    runner, first = evaluation.runner, evaluation.stages[0]
    # Counting is quick, and settles most cases before any prompt is built.
    if len(runner.cache.read_replies(first.cache_name)) < len(first.docs):
        return False
    statuses = runner.inspect_cache(evaluation.stages)
    return all(status.known and not status.missing for status in statuses)
