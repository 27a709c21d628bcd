"""Counting: by how much does a model miss the number of things in a picture?"""

from collections.abc import Sequence
from math import inf
from pathlib import Path

from tellback.tasks.benchmark import Benchmark
from tellback.tasks.definition import reading
from tellback.tasks.documents import Doc, Documents
from tellback.tasks.metrics import Metric, Outcome, per_group, share
from tellback.tasks.options import Options, user_path
from tellback.utils.numbers import read_number
from tellback.utils.records import read_rows

OWN_DATA = Path(__file__).parent / "data" / "counts.csv"


def documents(options: Options, inputs: bool) -> Documents:
    table, docs = user_path(options.data or OWN_DATA).absolute(), Documents([])
    for row in read_rows(table, ["id", "image", "thing", "count"]):
        doc: Doc = {
            "id": row.label("id"),
            "cluster": row.label("image"),
            "groups": {"thing": row.label("thing")},
            "thing": row.label("thing"),
            "target": row.number("count"),
        }
        if inputs:
            doc["inputs"] = {"images": [str(table.parent / row.label("image"))]}
        docs.append(doc)
    return docs


@reading
def number(reply: str, doc: Doc) -> float | None:
    return read_number(reply)


def outcome(doc: Doc, readings: Sequence[float | None]) -> Outcome:
    picked = readings[0]
    # A reply with no number counts as 0, so that a model gains nothing by giving none.
    error = abs((picked or 0) - doc["target"])
    return {"error": error, "unparsed": int(picked is None), "picked": picked}


def metrics(docs: Sequence[Doc]) -> list[Metric]:
    error = Metric("error", higher_is_better=False, bounds=(0, inf))
    return [error, share("unparsed", higher_is_better=False), *per_group(error, docs, "thing")]


BENCHMARK = Benchmark(name="counting", tasks=["counting"])
