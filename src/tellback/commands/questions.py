"""`tellback questions`: a validated question set from one's own clips or images."""

import os
from collections.abc import Iterator
from dataclasses import asdict
from hashlib import sha256
from pathlib import Path
from typing import Any, NotRequired

from more_itertools import map_reduce

from tellback.authoring.drafts import DEFAULT_ASPECTS, load_collection
from tellback.authoring.writing import MAX_CALLS, Check, QuestionWriter, build_document, plan_drafts
from tellback.captions.captioning import read_aspects
from tellback.models.checks import check_spec, resolve_video_mode
from tellback.models.generation import Decoding
from tellback.models.spec import ModelArguments
from tellback.models.video import describe_video_input
from tellback.results.encodings import add_encoding_notes
from tellback.results.notes import Printable, add_notes
from tellback.results.record import Usage
from tellback.runner.ask import open_workspace
from tellback.runner.cache import ReplyCache
from tellback.runner.handle import ModelHandle
from tellback.tasks.options import FrameOptions, user_path
from tellback.tasks.registry import Registry
from tellback.utils.arguments import Arguments, parse_arguments
from tellback.utils.errors import InputError, RunError
from tellback.utils.files import file_digest, to_json, write_json, write_json_lines, write_text
from tellback.utils.files.text import read_json
from tellback.utils.media.images import check_images
from tellback.utils.render.tables import Table


class WrittenQuestions(Printable):
    benchmark: str
    items: int
    drafts: int
    calls: NotRequired[dict[str, int]]  # of a dry run, which has none of those below
    video_input: NotRequired[str]  # the mode in which the writer got the clips
    kept: NotRequired[int]
    funnel: NotRequired[list[Check]]
    spent: NotRequired[dict[str, dict[str, int | None]]]


@add_encoding_notes
def questions(
    media: str | Path,
    *,
    output_path: str | Path | None = None,
    model: Any = None,
    model_args: Arguments = None,
    reader: Any = None,
    reader_args: Arguments = None,
    references: str | Path | None = None,
    taxonomy: str | Path | None = None,
    per_item: int = 5,
    frames: int | None = None,
    fps: float | None = None,
    frame_pixels: int | None = None,
    video_input: str = "auto",
    processor_args: Arguments = None,
    gen_kwargs: Arguments = None,
    batch_size: int | str | None = None,
    device: str | None = None,
    seed: int = 1234,
    dry_run: bool = False,
) -> WrittenQuestions:
    """Generates and validates questions about a folder of images or clips. Writes the kept ones to
    `questions.jsonl`, which `video` or `captionqa` runs unchanged, and the rest to a rejects
    file."""
    if per_item < 1:
        raise InputError(f"--per_item is {per_item}. Give 1 or more.")
    collection = load_collection(user_path(media), user_path(references) if references else None)
    frame_options = FrameOptions.parse(
        {"frames": frames, "fps": fps, "frame_pixels": frame_pixels, "video_input": video_input}
    )
    drafts = plan_drafts(list(collection.files), _load_aspects(taxonomy), per_item)
    benchmark = Registry().find_for_media(collection.noun)
    result = WrittenQuestions(
        benchmark=benchmark.name,
        items=len(collection.files),
        drafts=len(drafts),
        tables=[],
        notes=[],
        typed_notes=[],
        files={},
    )
    add_notes(result, collection.notes)
    if dry_run:
        calls = {stage: each * len(drafts) for stage, each in MAX_CALLS.items()}
        rows: list[list[Any]] = [*map(list, calls.items()), ["all", sum(calls.values())]]
        table = Table(
            title="Calls, if no draft is dropped", columns=["stage", "at most"], rows=rows
        )
        return result | {"calls": calls, "tables": [table]}

    arguments = ModelArguments(batch_size, device)
    writer_spec, reader_spec = (
        arguments.build_model_spec(model, model_args, processor_args),
        arguments.build_reader_spec(reader, reader_args),
    )
    if writer_spec is None or reader_spec is None or output_path is None:
        raise InputError(
            "Writing questions needs --model_args for a VLM, --reader_args for a text-only reader, "
            "and --output_path. Add them, or --dry_run."
        )
    decoding = Decoding.parse({"max_gen_toks": 96} | parse_arguments(gen_kwargs, "--gen_kwargs"))
    folder = user_path(output_path)
    _refuse_to_overwrite(folder)
    task = benchmark.get_task()
    items = collection.build_items(frame_options.sampling, frame_options.video_input)
    check_images(image for item in items for image in task.chain[0].load_images(item))
    check_spec(reader_spec, shows_images=False)
    check_spec(writer_spec, shows_images=True)
    if collection.is_video:
        result["video_input"] = mode = resolve_video_mode(writer_spec, frame_options.video_input)
        items = collection.build_items(frame_options.sampling, mode)
        input_note = (
            f"The model got each clip as {describe_video_input(mode, frame_options.sampling)}."
        )
        add_notes(result, [input_note], first=True)
    with open_workspace(folder) as (_, worker):
        models = ModelHandle(writer_spec, worker, seed), ModelHandle(reader_spec, worker, seed)
        writer = QuestionWriter(
            task, *models, ReplyCache(folder), collection, items, decoding, drafts
        )
        writer.run()
        spent = {stage: _summarize_usage(usage) for stage, usage in writer.usage.items()}
        result |= {"kept": len(writer.kept), "funnel": writer.funnel, "spent": spent}
        files = _save(writer, folder, result)
    if not writer.kept:
        reasons = ", ".join(f"{s['dropped']} {s['check']}" for s in writer.funnel if s["dropped"])
        raise RunError(
            f"None of the {len(drafts)} drafts survived ({reasons}). {files['rejects']} has each "
            "reason and reply. Try a larger model, reference captions, or a higher --per_item."
        )
    labelled = f"The {len(writer.kept)} questions are model-labelled."
    add_notes(result, [labelled, *writer.notes], first=True)
    return result | {"tables": _build_summary_tables(result), "files": files}


def _load_aspects(taxonomy: str | Path | None) -> list[tuple[str, str]]:
    """Returns the category and prompt wording of each aspect of the taxonomy, or the defaults."""
    if taxonomy is None:
        return list(DEFAULT_ASPECTS.items())
    return [
        (" - ".join(aspect.levels), str(aspect)) for aspect in read_aspects(user_path(taxonomy))
    ]


def _refuse_to_overwrite(folder: Path) -> None:
    """Raises an InputError if the folder has a `questions.jsonl` that this command did not
    write."""
    existing, record = folder / "questions.jsonl", folder / "funnel.json"
    if existing.exists() and not (
        record.exists() and file_digest(existing) in read_json(record).get("digests", [])
    ):
        raise InputError(
            f"{existing}: was edited, or not written by this command. Choose another --output_path."
        )


def _summarize_usage(usage: Usage) -> dict[str, int | None]:
    """Returns a stage's counts of calls, cached replies and tokens."""
    return {
        "calls": usage.requests,
        "reused": usage.requests - usage.sent,
        "prompt_tokens": usage.prompt_tokens,
        "reply_tokens": usage.reply_tokens,
    }


def _save(writer: QuestionWriter, folder: Path, result: WrittenQuestions) -> dict[str, str]:
    """Writes the rejects, the funnel's record and the kept questions. Returns the files' paths."""
    paths = {name: folder / f"{name}.jsonl" for name in ("questions", "rejects")}
    rejects = (
        {"id": draft.id, "reason": draft.rejection[0], "detail": draft.rejection[1]}
        | {k: v for k, v in asdict(draft).items() if k not in ("rejection", "index", "aspect")}
        for draft in writer.drafts
        if draft.rejection
    )
    write_json_lines(paths["rejects"], rejects)
    # The record is written first and has the old set's digest too, so a crash between is harmless.
    text = "".join(to_json(row) + "\n" for row in _build_question_rows(writer, folder))
    digests = [sha256(text.encode()).hexdigest()]
    if paths["questions"].exists():
        digests.append(file_digest(paths["questions"]))
    models = {"model": writer.model, "reader": writer.reader}
    model_records = {
        role: s.spec.describe().model_dump(exclude_unset=True) for role, s in models.items()
    }
    summary = {key: value for key, value in result.items() if key not in Printable.__annotations__}
    write_json(folder / "funnel.json", {**summary, **model_records, "digests": digests})
    if text:
        write_text(paths["questions"], text)
    else:
        paths.pop("questions").unlink(missing_ok=True)
    return {name: str(path) for name, path in paths.items()}


def _build_question_rows(writer: QuestionWriter, folder: Path) -> Iterator[dict[str, Any]]:
    """Yields a row of `questions.jsonl` for each image or clip that has a kept question."""
    collection, author, reader = writer.collection, writer.model, writer.reader
    labels = f"model-labelled: written by {author.spec.name}, filtered by {reader.spec.name}"
    for name, kept in map_reduce(writer.kept, lambda draft: draft.item).items():
        path = Path(os.path.relpath(collection.files[name].resolve(), folder.resolve())).as_posix()
        item_questions = [
            {"question": d.question, "choices": build_document(d)["options"]}
            | {"answer": d.answer, "category": [d.category]}
            for d in kept
        ]
        yield {
            "id": name,
            **({"video": path} if collection.is_video else {"images": [path]}),
            **({"reference": collection.references[name]} if name in collection.references else {}),
            "labels": labels,
            "questions": item_questions,
        }


def _build_summary_tables(result: WrittenQuestions) -> list[Table]:
    """Builds the tables of drafts dropped by each check, and of each stage's calls and tokens."""
    steps = [["drafted", "", result["drafts"]], *(list(s.values()) for s in result["funnel"])]
    costs = [[stage, *cost.values()] for stage, cost in result["spent"].items() if cost["calls"]]
    columns = ["stage", "calls", "reused", "prompt tokens", "reply tokens"]
    return [
        Table(title="Funnel", columns=["check", "dropped", "left"], rows=steps),
        Table(title="Spent", columns=columns, rows=costs),
    ]
