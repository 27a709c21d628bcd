"""A benchmark with every hook and YAML key of release 0.1.0's docs, and nothing else."""

from pathlib import Path

from tellback.tasks.benchmark import Benchmark
from tellback.tasks.definition import reading
from tellback.tasks.documents import Documents
from tellback.tasks.metrics import Metric
from tellback.tasks.options import Options
from tellback.tasks.scored import Table
from tellback.utils.records import read_rows


class ViewsOptions(Options):
    offset: int = 0


def documents(options, inputs):
    folder, docs = Path(options.data).absolute(), Documents([])
    for row in read_rows(folder / "questions.jsonl", ["id"]):
        name, images = row.label("id"), row.texts("images")
        doc = {"id": name, "cluster": name, "groups": {"domain": name[:3]}}
        doc["target"] = len(images) + options.offset
        if inputs:
            doc["inputs"] = {"images": [str(folder / image) for image in images]}
        docs.append(doc)
    return docs


def prompts(doc):
    return ["How many images are there?", "Count the images again."]


@reading
def number(reply, doc):
    return int(reply) if reply.isdigit() else None


def outcome(doc, readings):
    picked = None if None in readings else sum(readings) / 2
    error = None if picked is None else abs(picked - doc["target"])
    return {"error": error, "unparsed": int(picked is None), "picked": picked}


def metrics(docs):
    return [Metric("error", higher_is_better=False), Metric("unparsed", higher_is_better=False)]


def tables(scored):
    rows = [[doc["id"], scored.replies[doc["id"]][0]] for doc, _ in scored.marked()]
    own = Table(title="First replies", columns=["id", "reply"], rows=rows)
    return [scored.group_table("domain", ["error"]), own]


BENCHMARK = Benchmark(name="views", tasks=["views"], tables=tables, summary=["error"])
