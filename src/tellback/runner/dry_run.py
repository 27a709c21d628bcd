"""`--dry_run`: what a command would ask, with no model loaded and nothing sent or written."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TypedDict, final

from tellback.results.notes import Note, Printable, serialise_notes
from tellback.runner.cache import Pace, ReplyCache, merge_paces
from tellback.runner.evaluation import Evaluation
from tellback.runner.pipeline import describe_failure
from tellback.runner.plan import CommandPlan
from tellback.runner.progress import Work, estimate_loading, estimate_seconds, format_duration
from tellback.runner.race import Race
from tellback.runner.stage_runner import SharedResources, build_runner
from tellback.runner.validation import validate_model
from tellback.utils.errors import InputError, join_few
from tellback.utils.render.cells import ABSENT
from tellback.utils.render.tables import Table
from tellback.workers.local import LocalWorker


class StageCost(TypedDict):
    """Tokens and seconds are for the requests to send, and are None without a trial."""

    checkpoint: str | None
    stage: str
    requests: int
    stored: int
    to_send: int  # fewer than the rest where checkpoints or data sets share a request
    prompt_tokens: int | None
    reply_tokens: int | None
    seconds: float | None
    load_seconds: float | None


@final
class DryRun(Printable):
    stages: list[StageCost]
    requests: int
    stored: int
    to_send: int
    seconds: float | None  # with the time that the models take to load
    first_round: int | None  # the requests that a race sends at least
    refused: dict[str, str]  # why, by checkpoint
    verdict: str


def estimate_run(command: CommandPlan) -> DryRun:
    """Counts the requests that a command would send, and estimates their tokens and time."""
    root, shared = command.settings.folder, SharedResources(LocalWorker())
    evaluations, refused = _prepare_evaluations(command, shared)
    trial_folders = (root, *sorted(root.glob("*/"))) if root else ()
    paces = merge_paces(ReplyCache(folder).read_paces() for folder in trial_folders)
    costs = dict(_estimate_costs(evaluations, paces))
    seconds, covers_all = estimate_seconds(
        {work: cost["to_send"] for work, cost in costs.items()}, paces
    )
    timed = {work: paces[work.stage] for work in costs if work.stage in paces}
    to_load = {work: pace for work, pace in timed.items() if costs[work]["to_send"]}
    for work, load_seconds in estimate_loading(to_load).items():
        costs[work]["load_seconds"] = load_seconds
    stages, first_round = list(costs.values()), None
    if command.settings.race:
        opening = Race(evaluations, shared.progress).plan_round().values()
        first_round = sum(cost["to_send"] for _, cost in _estimate_costs(opening, paces))
    result = DryRun(
        stages=stages,
        requests=sum(cost["requests"] for cost in stages),
        stored=sum(cost["stored"] for cost in stages),
        to_send=sum(cost["to_send"] for cost in stages),
        seconds=seconds if covers_all else None,
        first_round=first_round,
        refused=refused,
        verdict="",
        tables=[_build_table(stages)],
        **serialise_notes(_list_notes(evaluations, list(timed.values()))),
        files={},
    )
    may_be_more = any(s.task.has_varying_items for each in evaluations for s in each.stages)
    result["verdict"] = _describe_total(result, may_be_more=may_be_more)
    return result


def _prepare_evaluations(
    command: CommandPlan, shared: SharedResources
) -> tuple[list[Evaluation], dict[str, str]]:
    """Returns the command's evaluations, and the reason for each checkpoint that cannot run."""
    root, evaluations, refused = command.settings.folder, [], {}
    for checkpoint, plans in command.plans.items():
        folder = root / checkpoint.name if root and checkpoint.name else root
        try:
            validate_model(plans, checkpoint.spec)
            runner = build_runner(command, checkpoint, folder, shared)
        except Exception as error:  # a damaged checkpoint can fail anywhere in its libraries
            if not command.is_sweep:
                raise
            refused[str(checkpoint.name)] = describe_failure(error)
            continue
        for plan in plans:
            evaluations.append(Evaluation(runner, plan, plan.list_stages_for(checkpoint.spec)))
    if not evaluations:
        reasons = " ".join(map(": ".join, refused.items()))
        raise InputError(f"Every checkpoint would fail. {reasons}")
    return evaluations, refused


def _estimate_costs(
    evaluations: Iterable[Evaluation], trials: Mapping[str, Pace]
) -> Iterator[tuple[Work, StageCost]]:
    """Yields each stage's cost. A request that stages share is counted only once."""
    planned: dict[object, set[str]] = {}
    for evaluation in evaluations:
        runner = evaluation.runner
        paces = {**trials, **runner.cache.read_paces()}
        for stage, known, missing in runner.inspect_cache(evaluation.stages):
            counted = sum(map(len, known.requests.values())) if known else 0
            requests, stored = max(counted, stage.request_count), counted - len(missing)
            owner = None if stage.task.is_for_reader else runner  # checkpoints share a reader's
            earlier = planned.setdefault((owner, stage.cache_name), set())
            to_send = requests - stored - len(missing & earlier)
            earlier |= missing
            pace = paces.get(stage.cache_name, Pace())
            share = to_send / pace.requests if pace.requests else 0.0
            cost = StageCost(
                checkpoint=runner.checkpoint.name,
                stage=stage.title,
                requests=requests,
                stored=stored,
                to_send=to_send,
                prompt_tokens=round(share * pace.prompt_tokens) if pace.prompt_tokens else None,
                reply_tokens=round(share * pace.reply_tokens) if pace.prompt_tokens else None,
                seconds=share * pace.seconds if pace.requests else None,
                load_seconds=0.0 if pace.requests else None,
            )
            yield runner.get_model(stage).describe_work(stage), cost


def _list_notes(evaluations: Sequence[Evaluation], paces: Sequence[Pace]) -> list[Note | str]:
    """Returns the notes on the data, and on how far the estimate can be trusted."""
    notes: list[Note | str] = []
    for stage in (stage for evaluation in evaluations for stage in evaluation.plan.stages):
        if not stage.reads:
            notes += [*stage.limit_notes, *stage.documents.notes]
        if stage.task.has_varying_items:
            notes.append(
                f"The requests of {stage.title} depend on earlier replies, so there may be more."
            )
    own_paces = (pace for each in evaluations for pace in each.runner.cache.read_paces().values())
    if models := join_few(dict.fromkeys(pace.model for pace in [*own_paces, *paces])):
        notes.append(f"Tokens and time are estimated from this folder's replies by {models}.")
    return notes


def _build_table(stages: Sequence[StageCost]) -> Table:
    """Builds the dry run's table of each stage's requests, tokens and time."""
    columns = ["stage", "requests", "stored", "to send", "prompt tokens", "reply tokens"]
    if stages[0]["checkpoint"]:
        columns.insert(0, "checkpoint")
    rows: list[list[object]] = []
    for cost in stages:
        counts = [cost["requests"], cost["stored"], cost["to_send"]]
        tokens = [cost["prompt_tokens"], cost["reply_tokens"]]
        numbers = [ABSENT if count is None else f"{count:,}" for count in counts + tokens]
        times = [
            format_duration(t) if t else ABSENT for t in (cost["load_seconds"], cost["seconds"])
        ]
        rows.append([*filter(None, [cost["checkpoint"]]), cost["stage"], *numbers, *times])
    title = "A dry run: nothing was loaded or sent"
    return Table(title=title, columns=[*columns, "loading", "time"], rows=rows)


def _describe_total(result: DryRun, *, may_be_more: bool) -> str:
    """Returns the sentence that says how many requests would be sent, and how long that takes."""
    count, first_round, seconds = result["to_send"], result["first_round"], result["seconds"]
    if not count:
        return f"All {result['requests']:,} replies are stored, so no model would be loaded."
    if first_round is None:
        amount = f"at least {count:,}" if may_be_more else f"{count:,}"
        sentence = f"It would send {amount} requests"
    else:
        opening = "The race's first round is stored already."
        if first_round:
            opening = f"The race would send at least {first_round:,} requests."
        sentence = f"{opening} If it stops no checkpoint, it sends {count:,}"
    if seconds is None:
        return f"{sentence}. For tokens and time, first run it in this folder with a small --limit."
    precision = "at least" if may_be_more else "about"
    return f"{sentence}, which would take {precision} {format_duration(seconds)}."
