"""What EncQA's YAML files name."""

from collections.abc import Sequence

from tellback.tasks.benchmark import Benchmark
from tellback.tasks.definition import reading
from tellback.tasks.documents import Doc, Documents, interleave
from tellback.tasks.encqa import data, prompts, scoring
from tellback.tasks.encqa.official import parse
from tellback.tasks.metrics import Metric, Outcome, per_group
from tellback.tasks.options import Options
from tellback.tasks.scored import Scored, Table, estimate
from tellback.utils.stats import MACRO_MEAN


def documents(options: Options, inputs: bool) -> Documents:
    docs = [_document(question) for question in data.load(options.data, images=inputs)]
    return Documents(interleave(docs, lambda doc: doc["groups"]["cell"]))


def _document(question: data.ChartQuestion) -> Doc:
    groups = {
        "task": question.task,
        "encoding": question.encoding,
        "cell": f"{question.task}/{question.encoding}",
    }
    if outlier := question.details.get("outlier_type"):
        groups["outlier"] = str(outlier)
    return {
        "id": str(question.index),
        "cluster": question.chart,
        "groups": groups,
        "question": question.text,
        "options": prompts.shuffled_options(question),
        "answer_type": question.answer_type,
        "target": question.answer,
    } | ({"inputs": {"images": [question.image]}} if question.image else {})


def direct_prompt(doc: Doc) -> str:
    return prompts.prompt(doc["answer_type"], doc["question"], doc["options"])


def chain_of_thought_prompt(doc: Doc) -> str:
    suffix = prompts.CHAIN_OF_THOUGHT
    return prompts.prompt(doc["answer_type"], doc["question"], doc["options"], suffix)


@reading
def official(reply: str, doc: Doc) -> data.Answer | None:
    return parse(reply, doc["answer_type"])


@reading
def flexible(reply: str, doc: Doc) -> data.Answer | None:
    return scoring.read_flexibly(reply, doc["answer_type"], doc["options"])


def outcome(doc: Doc, answers: Sequence[data.Answer | None]) -> Outcome:
    mark = scoring.mark(doc["target"], answers[0])
    return {
        "acc": int(mark.correct),
        "acc_macro": (int(mark.correct), doc["groups"]["cell"]),
        "exact": int(mark.exact),
        "smape": mark.smape,
        "jaccard": mark.jaccard,
        "unparsed": int(scoring.names_no_option(answers[0], doc["options"])),
        "picked": answers[0],
    }


def metrics(docs: Sequence[Doc]) -> list[Metric]:
    accuracy = Metric("acc")
    return [
        accuracy,
        Metric("acc_macro", MACRO_MEAN),
        Metric("exact"),
        Metric("smape", higher_is_better=False),
        Metric("jaccard"),
        Metric("unparsed", higher_is_better=False),
        *per_group(accuracy, docs, "task"),
        *per_group(accuracy, docs, "encoding"),
    ]


def cell_table(scored: Scored) -> Table:
    def accuracy(group: str) -> dict[str, float | None]:
        parts = scored.by_group(group).items()
        return {label: estimate(scored.metrics["acc"], part)[0] for label, part in parts}

    cells, tasks, encodings = accuracy("cell"), accuracy("task"), accuracy("encoding")
    columns = _in_order(encodings, data.ENCODINGS)
    overall = scored.values[f"acc,{scored.task.headline[1]}"]
    return Table(
        title=f"Accuracy by task × encoding ({scored.task.headline[1]})",
        columns=["task", *columns, "all"],
        rows=[
            *(
                [task, *(cells.get(f"{task}/{column}", "") for column in columns), tasks[task]]
                for task in _in_order(tasks, data.TASKS)
            ),
            ["all", *(encodings[column] for column in columns), overall],
        ],
    )


def _in_order(present: dict[str, float | None], known: Sequence[str]) -> list[str]:
    return [name for name in dict.fromkeys([*known, *present]) if name in present]


def tables(scored: Scored) -> list[Table]:
    return [cell_table(scored), scored.group_table("outlier", ["acc"])]


def remarks(scored: Scored) -> list[str]:
    numeric = [result for doc, result in scored.marked() if doc["answer_type"] == "numeric"]
    parsed = sum(result["smape"] is not None for result in numeric)
    if parsed == len(numeric):
        return []
    name = scored.task.headline[1]
    return [f"smape ({name}) stands on the {parsed} parsed of {len(numeric)} numeric replies."]


BENCHMARK = Benchmark(
    name="encqa",
    tasks=["encqa", "encqa_cot"],
    tables=tables,
    remarks=remarks,
    summary=["acc", "acc_macro", "exact", "smape", "jaccard", "unparsed"],
)
