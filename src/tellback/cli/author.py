"""The commands that generate and audit question sets."""

from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

import tellback
from tellback.cli import flags
from tellback.cli.output import emit, show_sections

_Benchmark = Annotated[
    str | None,
    Argument(
        help="A benchmark that reads captions, such as captionqa, video, claims or answers. "
        "[default: the one that suits the data]"
    ),
]
_Captions = Annotated[
    Path | None,
    Option(
        "--captions",
        help="A file of captions, with their items' ids. [default: the set's references]",
    ),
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
        Path | None,
        Option(
            "--references",
            help="A file of true captions, whose ids are the names of the clips or images.",
        ),
    ] = None,
    taxonomy: Annotated[
        Path | None, Option("--taxonomy", help="A JSON file of the aspects to ask about.")
    ] = None,
    per_item: Annotated[
        int, Option("--per_item", help="How many questions to draft for each clip or image.")
    ] = 5,
    frames: Annotated[
        int | None,
        Option(
            "--frames",
            help="The number of frames to take from each clip. With --fps, the most to take.",
        ),
    ] = None,
    fps: Annotated[
        float | None, Option("--fps", help="Take this many frames for each second of a clip.")
    ] = None,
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
    dry_run: Annotated[
        bool,
        Option("--dry_run", help="Only say how many requests this could take, and load no model."),
    ] = False,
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
        str | None,
        Option(
            "--second_reader", help="The back end of a second reader, to compare with the first."
        ),
    ] = None,
    second_reader_args: Annotated[
        str | None, Option("--second_reader_args", help="The second reader's arguments.")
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
    """List the questions that the reader can guess without a caption.

    With --model_args, that model also answers from the images or clips themselves.
    """
    command = partial(tellback.audit_questions, **flags.keywords(context))
    emit(command, show_sections, as_json=as_json)


def charts(
    context: Context,
    output_path: Annotated[Path, Option("--output_path", help="The Parquet file to write.")],
    seed: flags.Seed = 0,
    per_cell: Annotated[int, Option("--per_cell", help="Questions in each cell.")] = 50,
    cells: Annotated[
        list[str] | None,
        Option(
            "--cells",
            help="Draw only these tasks, encodings or task/encoding pairs. [default: all]",
        ),
    ] = None,
    marks: Annotated[
        list[int] | None, Option("--marks", help="Marks in a chart, 4 to 12. [default: 5]")
    ] = None,
    min_difference: Annotated[
        list[float] | None,
        Option(
            "--min_difference",
            help="The smallest difference that decides an answer, from 0.01 to 0.3 of the "
            "scale. [default: 0.15]",
        ),
    ] = None,
    size: Annotated[
        list[int] | None, Option("--size", help="The longer side in pixels. [default: 512]")
    ] = None,
    workers: Annotated[
        int | None,
        Option("--workers", help="The number of processes. [default: one for each core]"),
    ] = None,
    contact_sheet: Annotated[
        Path | None,
        Option("--contact_sheet", help="Also draw each cell's first question into this PNG file."),
    ] = None,
    as_json: flags.Json = False,
) -> None:
    """Draw new chart questions that `tellback run encqa --data` can run.

    Repeat --marks, --min_difference or --size to get several levels of difficulty.
    """
    emit(partial(tellback.charts, **flags.keywords(context)), show_sections, as_json=as_json)
