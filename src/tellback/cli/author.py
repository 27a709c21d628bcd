"""The commands that make and check question sets."""

from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

import tellback
from tellback.cli import flags
from tellback.cli.output import emit, show_sections

_Benchmark = Annotated[str | None, Argument(help="captionqa or video. [default: as the data says]")]
_Captions = Annotated[
    Path | None, Option("--captions", help="Captions by id. [default: a video set's references]")
]


def questions(
    context: Context,
    media: Annotated[Path, Argument(help="A folder of clips, or of images.")],
    output_path: flags.OptionalFolder = None,
    model: flags.Model = None,
    model_args: flags.ModelArgs = None,
    reader: flags.Reader = None,
    reader_args: flags.ReaderArgs = None,
    references: Annotated[
        Path | None, Option("--references", help="Reference captions, by file name.")
    ] = None,
    taxonomy: Annotated[
        Path | None, Option("--taxonomy", help="Nested JSON of aspects to ask about.")
    ] = None,
    per_item: Annotated[int, Option("--per_item", help="Drafts for each clip or image.")] = 5,
    frames: Annotated[int | None, Option("--frames", help="Frames a clip, or their cap.")] = None,
    fps: Annotated[float | None, Option("--fps", help="Sample frames at this rate.")] = None,
    frame_pixels: Annotated[
        int | None, Option("--frame_pixels", help="Scale each frame down to this many pixels.")
    ] = None,
    video_input: Annotated[
        str,
        Option(
            "--video_input",
            help="How a clip reaches the model: auto, native, timed_frames or frames.",
        ),
    ] = "auto",
    processor_args: flags.ProcessorArgs = None,
    gen_kwargs: flags.GenKwargs = None,
    batch_size: flags.BatchSize = None,
    device: flags.Device = None,
    seed: flags.Seed = 1234,
    dry_run: Annotated[bool, Option("--dry_run", help="Only estimate the calls.")] = False,
    as_json: flags.Json = False,
) -> None:
    """Write and validate questions for your own videos or images. Run it again to resume."""
    emit(partial(tellback.questions, **flags.keywords(context)), show_sections, as_json=as_json)


def audit_reader(
    context: Context,
    benchmark: _Benchmark = None,
    data: flags.Data = None,
    captions: _Captions = None,
    reader: flags.Reader = None,
    reader_args: flags.ReaderArgs = None,
    reader_gen_kwargs: flags.ReaderGenKwargs = None,
    second_reader: Annotated[
        str | None, Option("--second_reader", help="Back end of a reader to compare with.")
    ] = None,
    second_reader_args: Annotated[
        str | None, Option("--second_reader_args", help="Its model arguments.")
    ] = None,
    option: flags.TaskOptions = None,
    batch_size: flags.BatchSize = None,
    device: flags.Device = None,
    limit: flags.Limit = None,
    output_path: flags.OptionalFolder = None,
    include_path: flags.IncludePath = None,
    as_json: flags.Json = False,
) -> None:
    """Measure a reader with true, empty and swapped captions, and call it fit or unfit."""
    emit(partial(tellback.audit_reader, **flags.keywords(context)), show_sections, as_json=as_json)


def audit_questions(
    context: Context,
    benchmark: _Benchmark = None,
    data: flags.Data = None,
    captions: _Captions = None,
    reader: flags.Reader = None,
    reader_args: flags.ReaderArgs = None,
    model: flags.Model = None,
    model_args: flags.ModelArgs = None,
    processor_args: flags.ProcessorArgs = None,
    option: flags.TaskOptions = None,
    batch_size: flags.BatchSize = None,
    device: flags.Device = None,
    limit: flags.Limit = None,
    output_path: flags.OptionalFolder = None,
    include_path: flags.IncludePath = None,
    as_json: flags.Json = False,
) -> None:
    """List the questions that can be guessed blind; with a VLM, give the caption's gap."""
    work = partial(tellback.audit_questions, **flags.keywords(context))
    emit(work, show_sections, as_json=as_json)


def charts(
    context: Context,
    output_path: Annotated[Path, Option("--output_path", help="The Parquet file to write.")],
    seed: flags.Seed = 0,
    per_cell: Annotated[int, Option("--per_cell", help="Questions in each cell.")] = 50,
    cells: Annotated[
        list[str] | None,
        Option("--cells", help="Tasks, encodings or task/encoding. [default: all]"),
    ] = None,
    marks: Annotated[
        list[int] | None, Option("--marks", help="Marks in a chart, 4 to 12. [default: 5]")
    ] = None,
    min_difference: Annotated[
        list[float] | None,
        Option("--min_difference", help="The gap to be seen, 0.01 to 0.3. [default: 0.15]"),
    ] = None,
    size: Annotated[
        list[int] | None, Option("--size", help="The longer side in pixels. [default: 512]")
    ] = None,
    workers: Annotated[int | None, Option("--workers", help="Processes. [default: cores]")] = None,
    contact_sheet: Annotated[
        Path | None, Option("--contact_sheet", help="Also draw one question a cell to this PNG.")
    ] = None,
    as_json: flags.Json = False,
) -> None:
    """Draw a fresh chart set in EncQA's schema. Repeat a difficulty flag for several levels."""
    emit(partial(tellback.charts, **flags.keywords(context)), show_sections, as_json=as_json)
