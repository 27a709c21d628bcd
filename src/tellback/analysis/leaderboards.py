"""CaptionQA's and EncQA's results in the forms that their authors take."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from more_itertools import map_reduce

from tellback.tasks.captionqa.data import HUB_NAME
from tellback.tasks.scored import Scored, Table, estimate
from tellback.utils.errors import InputError, first_few
from tellback.utils.records import Row

LEADERBOARD_IMAGES = 657


def checked_captions(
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


def leaderboard(scored: Scored, entry: Mapping[str, Any], official_reader: str | None) -> Table:
    own_data = entry["options"].get("data") not in (None, HUB_NAME)
    marks = ["own questions, not the benchmark's" if own_data else "public split, not the full set"]
    if entry["model"]["name"] != official_reader:
        marks.append(f"unofficial: read by {entry['model']['name']}")
    if entry["options"].get("yes_no") == "paper" or entry["limit"] is not None:
        marks.append("unofficial: yes_no=paper or --limit was set")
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


def authors_results(scored: Scored) -> dict[str, list[dict[str, Any]]]:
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


def encqa_responses(scored: Scored, rows: Iterable[Row]) -> list[dict[str, Any]]:
    """The data's own columns, less the images, with each reply as `model_response`."""
    asked, table = {doc["id"]: doc for doc in scored.docs}, []
    for index, row in enumerate(rows):
        if doc := asked.pop(str(index), None):
            if row.text("question") != doc["question"]:
                raise row.error("not the question that this run asked. Give that run's --data.")
            fields = {name: value for name, value in row.fields.items() if name != "image"}
            table.append(
                {"id": doc["id"]} | fields | {"model_response": scored.replies[doc["id"]][0]}
            )
    if asked:
        raise InputError(f"The data lacks the rows {first_few(asked)}. Give that run's --data.")
    return table
