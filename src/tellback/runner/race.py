"""`--race`: ask on ever larger samples, and only those checkpoints that could still be the best.

The rounds store replies and no results. A race that is run again therefore goes through the same
rounds from its stored replies, and comes to the same end.
"""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from more_itertools import flatten, map_reduce

from tellback.analysis.contest import Contest, round_sizes
from tellback.models.backends.vllm_sharing import runs_on_vllm
from tellback.results import kinds
from tellback.results.observed import Observed
from tellback.results.record import RaceEntry
from tellback.results.scored import Scored
from tellback.runner.agenda import Agenda, order_by_engine
from tellback.runner.answering import Answering, isolated
from tellback.runner.cache import Pace
from tellback.runner.plan import Plan
from tellback.runner.progress import Progress, time_for
from tellback.stage import Stage
from tellback.tasks.definition import ROLES, Role
from tellback.utils.errors import InputError, first_few

logger = logging.getLogger(__name__)

Limits = Mapping[str, int]  # by the label of the first stage of a chain


def contests_of(plans: Mapping[str, Plan]) -> dict[str, Contest]:
    """A contest for each first stage, whose sample all the stages after it share."""
    for plan in plans.values():
        for stage in (stage for stage in plan.stages if stage.label in plan.wanted):
            metrics = stage.task.metrics(stage.docs)
            if not stage.task.is_scored or (
                metrics[stage.task.headline(list(metrics))[0]].higher_is_better is None
            ):
                raise InputError(
                    f"{stage.task.name} has no score by which one checkpoint could be better than "
                    "another. Leave out that task, or --race."
                )
    firsts = ((stage, name) for name, plan in plans.items() for stage in plan.first_stages)
    return {
        label: Contest(
            [name for _, name in pairs], round_sizes(min(s.count or s.total for s, _ in pairs))
        )
        for label, pairs in map_reduce(firsts, lambda pair: pair[0].label).items()
    }


class Race:
    def __init__(
        self,
        entrants: Mapping[str, Answering],
        failed: dict[str, str],
        progress: Progress,
        agenda: Agenda,
    ) -> None:
        self._entrants, self._failed, self._progress = entrants, failed, progress
        self._order = order_by_engine({n: e.checkpoint.spec for n, e in entrants.items()})
        in_order = [entrants[name] for name in self._order]
        agenda.add(flatten(entrant.pair_with_models(entrant.stages()) for entrant in in_order))
        self._contests: dict[str, Contest] = {}

    def run(self) -> dict[str, Plan]:
        """Runs the rounds. Returns each checkpoint's plan, limited to the sample it reached."""
        self._start()
        while limits := self._next_limits():
            failures = len(self._failed)
            scored = self._round(limits)
            if len(self._failed) > failures:  # whoever it has beaten gets another chance
                self._start()
            else:
                self._judge(scored)
        self._progress.heading, self._progress.may_end_early = "", False
        self._progress.work.clear()
        return {name: self._final_plan(name) for name in self._names}

    @property
    def _names(self) -> list[str]:
        return [name for name in self._entrants if name not in self._failed]

    def _start(self) -> None:
        self._contests = contests_of({name: self._entrants[name].plan for name in self._names})

    def _next_limits(self) -> dict[str, Limits]:
        limits: dict[str, dict[str, int]] = {name: {} for name in self._names}
        for label, contest in self._contests.items():
            for name in contest.running(self._names):
                limits[name][label] = contest.sizes[contest.next_round]
        return {name: own for name, own in limits.items() if own}

    def _stages(self, name: str, limits: Limits, role: Role | None = None) -> list[Stage]:
        """Controls decide nothing, so they wait for the end."""
        entrant = self._entrants[name]
        stages = entrant.stages(entrant.plan.within(limits))
        return [s for s in stages if not s.control_of and role in (None, s.task.answered_by)]

    def _further(self, limits: Limits, rounds: int) -> Limits:
        """The limits of so many rounds later."""
        contests = {label: self._contests[label] for label in limits}
        return {
            label: contest.sizes[min(contest.next_round + rounds, len(contest.sizes) - 1)]
            for label, contest in contests.items()
        }

    def _round(self, limits: Mapping[str, Limits]) -> dict[str, dict[str, Scored]]:
        contests, progress = self._contests.values(), self._progress
        rounds = max(len(contest.sizes) for contest in contests)
        number = 1 + max(contest.next_round for contest in contests)
        order = [name for name in self._order if name in limits]
        progress.heading, progress.checkpoints = f"round {number} of {rounds}", order
        progress.may_end_early, progress.work = True, {}
        for name, own in limits.items():
            progress.work |= self._entrants[name].work(
                self._stages(name, self._further(own, rounds))
            )
        scored: dict[str, dict[str, Scored]] = {name: {} for name in limits}
        for role in ROLES:
            for name in [name for name in order if name not in self._failed]:
                with isolated(name, self._failed):
                    self._entrants[name].ask(self._stages(name, limits[name], role), scored[name])
                    if role == "model" and any(
                        s.usage and s.usage.sent for s in scored[name].values()
                    ):
                        self._work_ahead(name, limits[name], rounds, rivals=len(limits))
        return scored

    def _work_ahead(self, name: str, limits: Limits, rounds: int, rivals: int) -> None:
        """While a model is loaded, it answers later rounds too, if that takes less time than
        loading it and its share of the reader again. This never changes the verdict."""
        entrant, paces = self._entrants[name], self._progress.paces
        if not entrant.models["model"].spec.has_files:  # a server loads nothing
            return
        loads = dict.fromkeys(ROLES, 0.0)
        for stage in self._stages(name, limits):
            role, pace = stage.task.answered_by, paces.get(stage.replies_name, Pace())
            # A vLLM engine stays alive, so returning to a model does not cost another start.
            is_kept = runs_on_vllm(entrant.model(stage).spec)
            loads[role] = max(loads[role], pace.reload_seconds if is_kept else pace.load_seconds)
        spare = loads["model"] + (loads["reader"] + loads["checker"]) / rivals

        def seconds(ahead: int) -> float:
            work = entrant.work(self._stages(name, self._further(limits, ahead), "model"))
            return time_for(work, paces)[0]

        ahead = max(n for n in range(rounds) if seconds(n) - seconds(0) <= spare)
        if (further := self._further(limits, ahead)) != limits:
            entrant.ask(self._stages(name, further, "model"), {})

    def _judge(self, scored: Mapping[str, Mapping[str, Scored]]) -> None:
        observed: dict[str, dict[str, dict[str, Observed]]] = defaultdict(lambda: defaultdict(dict))
        for name, by_label in scored.items():
            plan = self._entrants[name].plan
            for label in (label for label in plan.wanted if label in by_label):
                observed[plan.first_of(label).label][label][name] = by_label[label].observed()
        for first, by_task in observed.items():
            contest, before = self._contests[first], list(next(iter(by_task.values())))
            contest.judge(by_task)
            said = f"none of the {len(before)} is clearly behind"
            if stopped := [name for name in before if contest.behind(name)]:
                left = len(before) - len(stopped)
                said = f"{first_few(stopped)} fell clearly behind, which leaves {left} in the race"
            unit = self._entrants[before[0]].plan.first_of(first).unit
            logger.info(
                "%s on %d %s: %s.", ", ".join(by_task), contest.reached[before[0]], unit, said
            )

    def _final_plan(self, name: str) -> Plan:
        plan = self._entrants[name].plan
        firsts = {stage.label: self._placed(name, stage) for stage in plan.first_stages}
        return plan.starting_with(firsts)

    def _placed(self, name: str, first: Stage) -> Stage:
        """A result that is whole already is not cut short."""
        contest = self._contests[first.label]
        count, leader = contest.reached[name], contest.behind(name)
        is_short = count < contest.sizes[-1] and not self._is_whole(name, first.label)
        kind = kinds.RACE_STOPPED if leader else kinds.RACE_WON
        if not is_short:
            kind, count = kinds.RACE_FINISHED, contest.sizes[-1]
        rival = self._entrants[leader].checkpoint.spec if leader else None
        entry = RaceEntry(
            tests=contest.tests,
            is_short=is_short,
            behind=leader,
            behind_model=rival.identity if rival else None,
        )
        note = kind(count=count, total=first.total, unit=first.unit, leader=leader)
        return replace(first, limit=count, race=(entry, note))

    def _is_whole(self, name: str, label: str) -> bool:
        stages = self._stages(name, {label: self._contests[label].sizes[-1]})
        entrant = self._entrants[name]
        # Counting is quick, and settles most cases before any prompt is made.
        if any(len(entrant.cache.stored(s.replies_name)) < len(s.docs) for s in stages[:1]):
            return False
        return all(fed and not missing for _, fed, missing in entrant.stored(stages))


def first_round(plans: Mapping[str, Plan]) -> dict[str, Plan]:
    contests = contests_of(plans)
    return {
        name: plan.within({s.label: contests[s.label].sizes[0] for s in plan.first_stages})
        for name, plan in plans.items()
    }


def check_race(plans: Sequence[Plan]) -> None:
    if len(plans) < 2:
        raise InputError(
            "--race compares several checkpoints. Repeat --model_args or --captions, or give a "
            "pattern such as 'pretrained=out/checkpoint-*'."
        )
    contests_of({str(number): plan for number, plan in enumerate(plans)})
