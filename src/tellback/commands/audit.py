"""`tellback audit reader` and `tellback audit questions`."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tellback.authoring import audit
from tellback.authoring.quiz import SHUFFLES, Quiz, captioned
from tellback.models.checks import check_spec
from tellback.models.spec import ModelSpec
from tellback.runner.dispatch import asking_in
from tellback.runner.specs import Specs
from tellback.tasks.benchmark import Benchmark, load_benchmark
from tellback.tasks.documents import Doc, items_digest
from tellback.tasks.options import Options, user_path
from tellback.tasks.scored import Table
from tellback.utils.arguments import Arguments
from tellback.utils.errors import InputError
from tellback.utils.files import write_json
from tellback.utils.media import check_images
from tellback.utils.records import read_rows


@dataclass(frozen=True)
class _QuestionSet:
    benchmark: Benchmark
    options: Options
    docs: list[Doc]  # with captions, where there are any
    notes: list[str]


def _load(name: str | None, options: Mapping[str, Any], limit: float | None) -> _QuestionSet:
    benchmark = load_benchmark(name or _benchmark_of(options.get("data")))
    if benchmark.caption_task is None:
        raise InputError(f"{benchmark.name} has no reader to audit. Give captionqa or video.")
    if limit is not None and limit < 1:
        raise InputError(f"--limit is {limit}. Give a number of questions.")
    task = benchmark.task()
    parsed = task.options.parse(options)
    loaded = task.documents(parsed, inputs=options.get("captions") is not None)
    docs: list[Doc] = loaded[: None if limit is None else int(limit)]
    references = {doc["cluster"]: doc["reference"] for doc in docs if doc.get("reference")}
    if "inputs" not in docs[0] and all(doc["cluster"] in references for doc in docs):
        notes = [*loaded.notes, "The reference captions stand as the captions."]
        return _QuestionSet(benchmark, parsed, captioned(docs, references), notes)
    return _QuestionSet(benchmark, parsed, docs, loaded.notes)


def _benchmark_of(data: str | Path | None) -> str:
    path = user_path(data or "")
    file = path / "questions.jsonl" if path.is_dir() else path
    if data is None or not file.is_file():
        return "captionqa"
    return "video" if "video" in next(read_rows(file, ["question"])).fields else "captionqa"


def _checked_reader(spec: ModelSpec | None) -> ModelSpec:
    if spec is None:
        raise InputError("An audit needs a reader. Add --reader hf --reader_args pretrained=NAME.")
    check_spec(spec, shows_images=False)
    return spec


def _options(options: Mapping[str, Any] | None, **flags: Any) -> dict[str, Any]:
    return dict(options or {}) | {name: value for name, value in flags.items() if value is not None}


def audit_reader(
    benchmark: str | None = None,
    *,
    data: str | Path | None = None,
    captions: str | Path | None = None,
    reader: Any = None,
    reader_args: Arguments = None,
    second_reader: Any = None,
    second_reader_args: Arguments = None,
    options: Mapping[str, Any] | None = None,
    batch_size: int | str | None = None,
    device: str | None = None,
    limit: float | None = None,
    output_path: str | Path | None = None,
) -> dict[str, Any]:
    """Measure a reader on a question set whose captions are known to be true."""
    loaded = _load(benchmark, _options(options, data=data, captions=captions), limit)
    if "inputs" not in loaded.docs[0]:
        raise InputError("Auditing a reader needs true captions. Give them with --captions.")
    if len({doc["inputs"]["caption"] for doc in loaded.docs}) < 2:
        raise InputError("Swapping captions takes two different ones. Add items or raise --limit.")
    specs = Specs(batch_size, device)
    second = specs.reader(second_reader, second_reader_args, "second_reader")
    readers = [
        _checked_reader(s) for s in [specs.reader(reader, reader_args), *filter(None, [second])]
    ]
    with asking_in(user_path(output_path) if output_path else None) as asker:
        quiz = Quiz(asker, loaded.benchmark.task())
        audits = [audit.audit_reader(quiz, spec, loaded.docs) for spec in readers]
    figures = [own for own, _ in audits]
    columns = [audit.reader_rows(own) for own in figures]
    table = Table(
        title=f"Reader audit on {len(loaded.docs)} questions (± is a clustered standard error)",
        columns=["measure", *(own["reader"] for own in figures)],
        rows=[[name, *(column[name] for column in columns)] for name in columns[0]],
    )
    result: dict[str, Any] = {"benchmark": loaded.benchmark.name, "n": len(loaded.docs)}
    result |= {"fit": figures[0]["fit"], "readers": figures, "notes": list(loaded.notes)}
    if second is not None:
        both = result["comparison"] = audit.compare_readers(audits)
        credit = " against ".join(f"{share:.0%}" for share in both["unearned_credit"])
        result["notes"].append(
            f"The readers agree on {both['agreement']:.0%} of the questions. "
            f"{both['more_lenient'] or 'Neither'} is the more lenient (right with an empty or "
            f"swapped caption: {credit})."
        )
    verdict = "\n".join(own["verdict"] for own in figures)
    return result | {"verdict": verdict, "tables": [table], "files": {}}


def audit_questions(
    benchmark: str | None = None,
    *,
    data: str | Path | None = None,
    captions: str | Path | None = None,
    reader: Any = None,
    reader_args: Arguments = None,
    model: Any = None,
    model_args: Arguments = None,
    processor_args: Arguments = None,
    options: Mapping[str, Any] | None = None,
    batch_size: int | str | None = None,
    device: str | None = None,
    limit: float | None = None,
    output_path: str | Path | None = None,
) -> dict[str, Any]:
    """List the questions that can be guessed blind; with a VLM, score the media itself."""
    loaded = _load(benchmark, _options(options, data=data, captions=captions), limit)
    specs, looker = Specs(batch_size, device), None
    guesser = _checked_reader(specs.reader(reader, reader_args))
    if vlm := specs.model(model, model_args, processor_args):
        task = loaded.benchmark.task(loaded.benchmark.caption_task)
        asked = {doc["cluster"] for doc in loaded.docs}
        items = task.documents(loaded.options, inputs=True)
        looker = vlm, {item["id"]: task.images(item) for item in items if item["id"] in asked}
        check_images(image for images in looker[1].values() for image in images)
        check_spec(vlm, shows_images=True)
    with asking_in(user_path(output_path) if output_path else None) as asker:
        found = audit.audit_questions(
            Quiz(asker, loaded.benchmark.task()), guesser, loaded.docs, looker
        )
    if output_path:  # a report of the run in this folder shows the blind score as a control
        record = found | {"items": items_digest(loaded.docs), "reader": guesser.name}
        write_json(user_path(output_path) / "audit_questions.json", record)
    scores = Table(
        title="Score from each source (gap: media minus caption)",
        columns=["source", "score", "stderr"],
        rows=[[name, *estimate.values()] for name, estimate in found["scores"].items()],
    )
    guessable = Table(
        title="Guessable with no caption",
        columns=["id", "question", f"right of {SHUFFLES}"],
        rows=[list(question.values()) for question in found["guessable"]],
    )
    return {"benchmark": loaded.benchmark.name, "n": len(loaded.docs), **found} | {
        "verdict": f"{len(guessable['rows'])} of {len(loaded.docs)} questions were guessed blind.",
        "tables": [table for table in (guessable, scores) if table["rows"]],
        "notes": loaded.notes + found["notes"],
        "files": {},
    }
