"""Checklist: what share of the claims in a model's captions do the facts support?"""

import json
import re
from collections.abc import Sequence
from pathlib import Path

from tellback.tasks.benchmark import Benchmark
from tellback.tasks.definition import reading
from tellback.tasks.documents import Doc, Documents, Sample
from tellback.tasks.metrics import Metric, Outcome, share
from tellback.tasks.options import Options, user_path
from tellback.utils.records import read_rows
from tellback.utils.stats import RATIO

OWN_DATA = Path(__file__).parent / "data" / "pictures.csv"


def pictures(options: Options, inputs: bool) -> Documents:
    table, docs = user_path(options.data or OWN_DATA).absolute(), Documents([])
    for row in read_rows(table, ["id", "image", "reference"]):
        name = row.label("id")
        doc: Doc = {"id": name, "cluster": name, "groups": {}, "target": row.text("reference")}
        if inputs:
            doc["inputs"] = {"images": [str(table.parent / row.label("image"))]}
        docs.append(doc)
    return docs


def checklist(doc: Doc, earlier: Sequence[Sample]) -> list[Doc]:
    lines = (re.sub(r"^\s*(?:[-*]|\d+[.)])\s", "", line) for line in earlier[0].reply.split("\n"))
    claims = [line.strip() for line in lines if line.strip()]
    return [{"claims": claims}] if claims else []


@reading
def verdicts(reply: str, doc: Doc) -> list[bool] | None:
    try:
        given = json.loads(reply[reply.find("{") : reply.rfind("}") + 1])
    except ValueError:
        return None
    # A missing verdict is never filled in, so the whole reply is then unparsed.
    listed = [given.get(str(number)) for number in range(1, len(doc["claims"]) + 1)]
    return listed if all(isinstance(verdict, bool) for verdict in listed) else None


def outcome(doc: Doc, readings: Sequence[list[bool] | None]) -> Outcome:
    picked, count = readings[0], len(doc["claims"])
    return {
        "supported": (sum(picked or []), count),  # an unparsed reply supports no claim
        "claims": count,
        "unparsed": int(picked is None),
        "picked": picked,
    }


def metrics(docs: Sequence[Doc]) -> list[Metric]:
    return [
        Metric("supported", RATIO, bounds=(0, 1)),
        Metric("claims", higher_is_better=None),
        share("unparsed", higher_is_better=False),
    ]


BENCHMARK = Benchmark(name="checklist", tasks=["checklist"], clusters_are="pictures")
