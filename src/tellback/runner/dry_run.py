"""`--dry_run`: what a command would ask, with no model loaded and nothing sent or written."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TypedDict, final

from more_itertools import ilen

from tellback.results.notes import Note, Printable, noted
from tellback.runner.agenda import Agenda
from tellback.runner.answering import Answering, isolated
from tellback.runner.cache import Pace, ReplyCache, merge_paces
from tellback.runner.checkpoints import Checkpoint
from tellback.runner.plan import Plan
from tellback.runner.progress import Progress, Work, duration, estimate_loading, time_for
from tellback.runner.race import first_round
from tellback.utils.errors import InputError, first_few
from tellback.utils.render.cells import ABSENT
from tellback.utils.render.tables import Table
from tellback.workers.local import LocalWorker


class StageCost(TypedDict):
    """Tokens and seconds are for the requests to send, and are None without a trial."""

    checkpoint: str | None
    stage: str
    requests: int
    stored: int
    to_send: int  # fewer than the rest where checkpoints share a request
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


def dry_run(plans: Sequence[tuple[Checkpoint, Plan]]) -> DryRun:
    root, progress, refused = plans[0][1].settings.folder, Progress(), dict[str, str]()
    entrants = {}
    for checkpoint, plan in plans:
        with isolated(str(checkpoint.name), refused):
            plan.check_model(checkpoint.spec)
            folder = root / checkpoint.name if root and checkpoint.name else root
            entrants[str(checkpoint.name)] = Answering(
                checkpoint, plan, folder, LocalWorker(), progress, Agenda()
            )
    if not entrants:
        raise InputError(
            "Every checkpoint would fail. " + " ".join(map(": ".join, refused.items()))
        )
    trials = (root, *sorted(root.glob("*/"))) if root else ()
    paces = merge_paces(ReplyCache(folder).paces() for folder in trials)
    whole = {name: entrant.plan for name, entrant in entrants.items()}
    costs = dict(_costs(entrants, whole, paces))
    seconds, is_whole = time_for({work: cost["to_send"] for work, cost in costs.items()}, paces)
    to_load = {
        w: paces[w.stage] for w, cost in costs.items() if cost["to_send"] and w.stage in paces
    }
    for work, load_seconds in estimate_loading(to_load).items():
        costs[work]["load_seconds"] = load_seconds
    stages, least = list(costs.values()), None
    if plans[0][1].settings.race:
        opening = _costs(entrants, first_round(whole), paces)
        least = sum(cost["to_send"] for _, cost in opening)
    result = DryRun(
        stages=stages,
        requests=sum(cost["requests"] for cost in stages),
        stored=sum(cost["stored"] for cost in stages),
        to_send=sum(cost["to_send"] for cost in stages),
        seconds=seconds if is_whole else None,
        first_round=least,
        refused=refused,
        verdict="",
        tables=[_table(stages)],
        **noted(_notes(entrants, [paces[work.stage] for work in costs if work.stage in paces])),
        files={},
    )
    stages_left = (s for plan in whole.values() for s in plan.stages if s.task.has_varying_items)
    result["verdict"] = _verdict(result, may_be_more=any(stages_left))
    return result


def _costs(
    entrants: Mapping[str, Answering], plans: Mapping[str, Plan], trials: Mapping[str, Pace]
) -> Iterator[tuple[Work, StageCost]]:
    shared: set[str] = set()
    for name, entrant in entrants.items():
        paces = {**trials, **entrant.cache.paces()}
        for stage, known, missing in entrant.stored(entrant.stages(plans[name])):
            counted = ilen(r for each in known.requests.values() for r in each) if known else 0
            requests = max(counted, stage.request_count)
            stored, repeated = counted - len(missing), len(missing & shared)
            shared |= missing if stage.task.is_for_reader else set()
            to_send, pace = requests - stored - repeated, paces.get(stage.replies_name, Pace())
            share = to_send / pace.requests if pace.requests else None
            has_tokens = share is not None and pace.prompt_tokens > 0
            cost = StageCost(
                checkpoint=entrant.checkpoint.name,
                stage=stage.label,
                requests=requests,
                stored=stored,
                to_send=to_send,
                prompt_tokens=round((share or 0) * pace.prompt_tokens) if has_tokens else None,
                reply_tokens=round((share or 0) * pace.reply_tokens) if has_tokens else None,
                seconds=None if share is None else share * pace.seconds,
                load_seconds=None if share is None else 0.0,
            )
            yield entrant.model(stage).work(stage), cost


def _notes(entrants: Mapping[str, Answering], paces: Sequence[Pace]) -> Iterator[Note | str]:
    for entrant in entrants.values():
        for stage in entrant.plan.first_stages:
            yield from [*stage.notes_on_limit, *stage.documents.notes]
        for stage in (stage for stage in entrant.plan.stages if stage.task.has_varying_items):
            yield f"The requests of {stage.label} depend on earlier replies, so there may be more."
    own = (pace for entrant in entrants.values() for pace in entrant.cache.paces().values())
    if trials := dict.fromkeys(pace.model for pace in [*own, *paces]):
        yield f"Tokens and time are estimated from this folder's replies by {first_few(trials)}."


def _table(stages: Sequence[StageCost]) -> Table:
    def cells(cost: StageCost) -> list[object]:
        counts = [cost["requests"], cost["stored"], cost["to_send"]]
        tokens = [cost["prompt_tokens"], cost["reply_tokens"]]
        shown = [ABSENT if count is None else f"{count:,}" for count in counts + tokens]
        times = [duration(t) if t else ABSENT for t in (cost["load_seconds"], cost["seconds"])]
        return [*filter(None, [cost["checkpoint"]]), cost["stage"], *shown, *times]

    named = ["checkpoint"] * any(cost["checkpoint"] for cost in stages)
    return Table(
        title="A dry run: nothing was loaded or sent",
        columns=[
            *(*named, "stage", "requests", "stored", "to send"),
            *("prompt tokens", "reply tokens", "loading", "time"),
        ],
        rows=list(map(cells, stages)),
    )


def _verdict(result: DryRun, *, may_be_more: bool) -> str:
    count, least, seconds = result["to_send"], result["first_round"], result["seconds"]
    if not count:
        return f"All {result['requests']:,} replies are stored, so no model would be loaded."
    said = f"It would send {'at least ' * may_be_more}{count:,} requests"
    if least is not None:
        opening = f"The race would send at least {least:,} requests."
        opening = opening if least else "The race's first round is stored already."
        said = f"{opening} If it stops no checkpoint, it sends {count:,}"
    if seconds is not None:
        how = "at least" if may_be_more else "about"
        return f"{said}, which would take {how} {duration(seconds)}."
    return f"{said}. For tokens and time, first run it in this folder with a small --limit."
