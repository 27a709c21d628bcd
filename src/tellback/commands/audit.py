"""`tellback audit reader` and `tellback audit questions`."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NotRequired

from tellback.authoring import audit
from tellback.captions.report import AUDIT_FILE
from tellback.models.checks import check_spec, video_mode_for
from tellback.models.spec import ModelArguments, ModelSpec
from tellback.runner.dispatch import dispatching
from tellback.runner.quiz import SHUFFLES, Media, Quiz, captioned
from tellback.runner.selection import Selection, share_out
from tellback.tasks.benchmark import Benchmark
from tellback.tasks.documents import Doc, caption_id, items_digest
from tellback.tasks.options import FrameOptions, Options, user_path
from tellback.tasks.registry import IncludePath, Registry
from tellback.utils.arguments import Arguments, parse_arguments
from tellback.utils.errors import InputError
from tellback.utils.files import write_json
from tellback.utils.media.images import check_images
from tellback.utils.render.tables import Printable, Table


@dataclass(frozen=True)
class _QuestionSet:
    benchmark: Benchmark
    options: Options
    docs: list[Doc]  # with captions, where there are any
    notes: list[str]


class ReaderAudit(Printable):
    benchmark: str
    n: int
    fit: bool
    readers: list[audit.ReaderFigures]
    comparison: NotRequired[audit.ReaderComparison]
    verdict: str


class QuestionAudit(audit.QuestionFigures, Printable):
    benchmark: str
    n: int
    verdict: str


def _load(
    name: str | None,
    registry: Registry,
    limit: float | None,
    options: Mapping[str, Any] | None,
    **flags: Any,
) -> _QuestionSet:
    data = flags["data"] or (options or {}).get("data")
    benchmark = registry.find(name) if name else registry.for_data(data)
    if benchmark.caption_task is None:
        raise InputError(
            f"{benchmark.name} has no reader to audit. Name a benchmark that reads captions, such "
            "as captionqa."
        )
    if limit is not None and limit < 1:
        raise InputError(f"--limit is {limit}. Give a number of questions.")
    task = benchmark.task()
    share_out([selection := Selection(benchmark)], options, **flags)
    parsed = task.options.parse(given := selection.options_of(task.name))
    loaded = task.documents(parsed, inputs="captions" in given)
    docs: list[Doc] = loaded[: None if limit is None else int(limit)]
    references = {caption_id(doc): doc["reference"] for doc in docs if doc.get("reference")}
    if "inputs" not in docs[0] and all(caption_id(doc) in references for doc in docs):
        notes = [*loaded.notes, "The reference captions stand as the captions."]
        return _QuestionSet(benchmark, parsed, captioned(docs, references), notes)
    return _QuestionSet(benchmark, parsed, docs, loaded.notes)


def _checked_reader(spec: ModelSpec | None) -> ModelSpec:
    if spec is None:
        raise InputError("An audit needs a reader. Add --reader hf --reader_args pretrained=NAME.")
    check_spec(spec, shows_images=False)
    return spec


def audit_reader(
    benchmark: str | None = None,
    *,
    data: str | Path | None = None,
    captions: str | Path | None = None,
    reader: Any = None,
    reader_args: Arguments = None,
    reader_gen_kwargs: Arguments = None,
    second_reader: Any = None,
    second_reader_args: Arguments = None,
    options: Mapping[str, Any] | None = None,
    batch_size: int | str | None = None,
    device: str | None = None,
    limit: float | None = None,
    output_path: str | Path | None = None,
    include_path: IncludePath = None,
) -> ReaderAudit:
    """Measure a reader on a question set whose captions are known to be true."""
    loaded = _load(benchmark, Registry(include_path), limit, options, data=data, captions=captions)
    if "inputs" not in loaded.docs[0]:
        raise InputError("Auditing a reader needs true captions. Give them with --captions.")
    if len({doc["inputs"]["caption"] for doc in loaded.docs}) < 2:
        raise InputError(
            "The audit swaps captions between items, so it needs at least two different "
            "captions. Add items or raise --limit."
        )
    shared = ModelArguments(batch_size, device)
    second = shared.reader(second_reader, second_reader_args, "second_reader")
    readers = [
        _checked_reader(s) for s in [shared.reader(reader, reader_args), *filter(None, [second])]
    ]
    with dispatching(user_path(output_path) if output_path else None) as dispatcher:
        settings = parse_arguments(reader_gen_kwargs, "--reader_gen_kwargs")
        quiz = Quiz(dispatcher, loaded.benchmark.task(), settings, keeps_empty=True)
        audits = [audit.audit_reader(quiz, spec, loaded.docs) for spec in readers]
    figures = [own for own, _ in audits]
    columns = [audit.reader_rows(own) for own in figures]
    table = Table(
        title=f"Reader audit on {len(loaded.docs)} questions (± is a clustered standard error)",
        columns=["measure", *(own["reader"] for own in figures)],
        rows=[[name, *(column[name] for column in columns)] for name in columns[0]],
    )
    result = ReaderAudit(
        benchmark=loaded.benchmark.name,
        n=len(loaded.docs),
        fit=figures[0]["fit"],
        readers=figures,
        verdict="\n".join(own["verdict"] for own in figures),
        tables=[table],
        notes=list(loaded.notes),
        files={},
    )
    if second is not None:
        both = result["comparison"] = audit.compare_readers(audits)
        credit = " against ".join(f"{share:.0%}" for share in both["unearned_credit"])
        result["notes"].append(
            f"The readers agree on {both['agreement']:.0%} of the questions. "
            f"{both['more_lenient'] or 'Neither'} is the more lenient (right with an empty or "
            f"swapped caption: {credit})."
        )
    return result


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
    include_path: IncludePath = None,
) -> QuestionAudit:
    """List the questions that can be guessed blind; with a VLM, score the media itself."""
    loaded = _load(benchmark, Registry(include_path), limit, options, data=data, captions=captions)
    shared, looker = ModelArguments(batch_size, device), None
    guesser = _checked_reader(shared.reader(reader, reader_args))
    if vlm := shared.model(model, model_args, processor_args):
        check_spec(vlm, shows_images=True)
        task, own = loaded.benchmark.task(loaded.benchmark.caption_task), loaded.options
        if isinstance(own, FrameOptions):
            own = own.model_copy(update={"video_input": video_mode_for(vlm, own.video_input)})
        asked, items = set(map(caption_id, loaded.docs)), task.documents(own, inputs=True)
        looker = vlm, Media.of(task, [item for item in items if item["id"] in asked])
        check_images(image for images in looker[1].images.values() for image in images)
        loaded.notes.extend(items.notes)
    with dispatching(user_path(output_path) if output_path else None) as dispatcher:
        found = audit.audit_questions(
            Quiz(dispatcher, loaded.benchmark.task()), guesser, loaded.docs, looker
        )
    if output_path:  # a report of the run in this folder shows the blind score as a control
        record = {**found, "items": items_digest(loaded.docs), "reader": guesser.name}
        write_json(user_path(output_path) / AUDIT_FILE, record)
    scores = Table(
        title="Score from each source (gap: media minus caption)",
        columns=["source", "score", "stderr"],
        rows=[[name, own["value"], own["stderr"]] for name, own in found["scores"].items()],
    )
    guessable = Table(
        title="Guessable with no caption",
        columns=["id", "question", f"right of {SHUFFLES}"],
        rows=[list(question.values()) for question in found["guessable"]],
    )
    return QuestionAudit(
        benchmark=loaded.benchmark.name,
        n=len(loaded.docs),
        scores=found["scores"],
        guessable=found["guessable"],
        verdict=f"{len(guessable['rows'])} of {len(loaded.docs)} questions were guessed blind.",
        tables=[table for table in (guessable, scores) if table["rows"]],
        notes=loaded.notes + found["notes"],
        files={},
    )
