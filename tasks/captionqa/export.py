"""A run in the forms that CaptionQA's leaderboard and its authors take."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from more_itertools import map_reduce

from tellback.tasks.benchmark import ExportFlags, Submission
from tellback.tasks.captionqa import data
from tellback.tasks.captions import load_captions
from tellback.tasks.scored import Scored, Table, estimate
from tellback.tasks.task_run import TaskRun
from tellback.utils.errors import InputError, first_few
from tellback.utils.files import to_json
from tellback.utils.tables import to_markdown

LEADERBOARD_IMAGES = 657


def submission(run: TaskRun, flags: ExportFlags) -> Submission:
    options = data.CaptionQAOptions.parse(
        run.entry.options | ({"data": flags.data} if flags.data else {})
    )
    ids = [item.id for item in data.load(options, images=False).in_split(options.split)]
    source = (run.captioning or run).output.file("captions") or options.captions
    captions, tables, files = {}, [], {}
    if source and Path(source).exists():
        captions = load_captions(Path(source), run.benchmark.caption_task).texts
    if run.task != run.benchmark.caption_task:
        captions |= {d["cluster"]: d["inputs"]["caption"] for d in run.scored.docs}  # as scored
        tables = [_leaderboard(run)]
        files["leaderboard.md"] = to_markdown(tables)
        files["captionqa_results.json"] = to_json(_authors_results(run.scored), indent=2)
    files["captions.json"] = to_json(_checked_captions(captions, ids, run.output.samples.parent), 2)
    notes = [f"All {len(ids)} images have a caption."]
    if len(ids) != LEADERBOARD_IMAGES:
        notes.append(f"The leaderboard takes captions of all {LEADERBOARD_IMAGES} images.")
    return Submission(len(ids), files, notes, tables)


def _checked_captions(
    captions: Mapping[str, str], ids: Sequence[str], source: object
) -> dict[str, str]:
    problems = {
        "missing": [name for name in ids if name not in captions],
        "empty": [name for name in ids if not captions.get(name, "?").strip()],
    }
    if found := [
        f"{len(v)} caption(s) {kind}: {first_few(v)}" for kind, v in problems.items() if v
    ]:
        raise InputError(f"{source}: {'; '.join(found)}. Caption every image, with no --limit.")
    return {name: captions[name] for name in ids}


def _leaderboard(run: TaskRun) -> Table:
    scored, entry = run.scored, run.entry
    own_data = entry.options.get("data") not in (None, data.HUB_NAME)
    marks = ["own questions, not the benchmark's" if own_data else "public split, not the full set"]
    if entry.model and entry.model.name != run.benchmark.official_reader:
        marks.append(f"unofficial: read by {entry.model.name}")
    if entry.options.get("yes_no") == "paper" or entry.limit is not None:
        marks.append("unofficial: yes_no=paper or --limit was set")
    if unfinished := scored.unfinished.found:
        marks.append(
            f"{len(unfinished)} unfinished replies score as unparsed: {first_few(unfinished)}"
        )
    if run.task != "captionqa":
        marks.append(f"unofficial: the task is {run.task}")
    parts = [("overall", "all", scored.marked())] + [
        (group, label, part)
        for group in ("domain", "category")
        for label, part in scored.by_group(group).items()
    ]
    scores = [estimate(scored.metrics["score"], part)[0] or 0.0 for *_, part in parts]
    return Table(
        title=f"CaptionQA score in percent ({'; '.join(marks)})",
        columns=["part", "name", "n", "score"],
        rows=[
            [g, name, len(p), f"{100 * s:.2f}"]
            for (g, name, p), s in zip(parts, scores, strict=True)
        ],
    )


def _authors_results(scored: Scored) -> dict[str, list[dict[str, object]]]:
    return {
        image: [
            {
                "question": doc["question"],
                "choices": doc["choices"],
                "ground_truth": doc["options"][ord(doc["target"]) - ord("A")],
                "model_answer": outcome["picked"],
                "model_response": scored.replies[doc["id"]][0],
                "is_correct": bool(outcome["acc"]),
                "is_cannot_answer": bool(outcome["cannot"]),
                "score": round(outcome["score"], 4),
                "category": doc["category"],
            }
            for doc, outcome in marked
        ]
        for image, marked in map_reduce(scored.marked(), lambda pair: pair[0]["cluster"]).items()
    }
