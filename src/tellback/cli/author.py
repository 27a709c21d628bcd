"""The commands that generate and audit question sets."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

import tellback
from tellback.cli import flags
from tellback.cli.output import run_command, show_sections

_Benchmark = Annotated[
    str | None,
    Argument(
        help="A benchmark that reads captions, such as captionqa, video, claims or answers. "
        "[default: the one that suits the data]"
    ),
]
_Captions = Annotated[
    Path | None, Option(help="A file of captions, by id. [default: the set's references]")
]


def questions(
    context: Context,
    media: Annotated[Path, Argument(help="A folder of clips, or of images.")],
    output_path: flags.OutputFolder = None,
    model: flags.Model = None,
    model_args: flags.ModelArgs = None,
    reader: flags.Reader = None,
    reader_args: flags.ReaderArgs = None,
    references: Annotated[
        Path | None, Option(help="A file of true captions, whose ids are the media's names.")
    ] = None,
    taxonomy: Annotated[
        Path | None, Option(help="A JSON file of the aspects to ask about.")
    ] = None,
    per_item: Annotated[
        int, Option("--per_item", help="How many questions to draft for each clip or image.")
    ] = 5,
    frames: Annotated[
        int | None, Option(help="Frames to sample from a clip. With --fps, the maximum.")
    ] = None,
    fps: Annotated[float | None, Option(help="Frames to sample per second of a clip.")] = None,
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
        bool, Option("--dry_run", help="Only estimate the number of requests. No model is loaded.")
    ] = False,
    as_json: flags.Json = False,
) -> None:
    """Write and validate questions for your own videos or images. Run again to resume."""
    run_command(tellback.questions, context, show_sections)


def audit_reader(
    context: Context,
    benchmark: _Benchmark = None,
    data: flags.Data = None,
    captions: _Captions = None,
    reader: flags.Reader = None,
    reader_args: flags.ReaderArgs = None,
    reader_gen_kwargs: flags.ReaderGenKwargs = None,
    second_reader: Annotated[
        str | None, Option("--second_reader", help="The backend of a second reader to compare.")
    ] = None,
    second_reader_args: Annotated[
        str | None, Option("--second_reader_args", help="The second reader's arguments.")
    ] = None,
    option: flags.TaskOptions = None,
    batch_size: flags.BatchSize = None,
    device: flags.Device = None,
    limit: flags.Limit = None,
    output_path: flags.OutputFolder = None,
    include_path: flags.IncludePath = None,
    as_json: flags.Json = False,
) -> None:
    """Test a reader with true, empty and swapped captions."""
    run_command(tellback.audit_reader, context, show_sections)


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
    output_path: flags.OutputFolder = None,
    include_path: flags.IncludePath = None,
    as_json: flags.Json = False,
) -> None:
    """List the questions that the reader can guess without a caption.

    With --model_args, that model also answers from the images or clips themselves.
    """
    run_command(tellback.audit_questions, context, show_sections)


def charts(
    context: Context,
    output_path: Annotated[Path, Option("--output_path", help="The Parquet file to write.")],
    seed: Annotated[int, Option(help="The seed from which the charts are generated.")] = 0,
    per_cell: Annotated[
        int, Option("--per_cell", help="Questions for each pair of task and encoding.")
    ] = 50,
    cells: Annotated[
        list[str] | None,
        Option(
            metavar="NAME",
            help="Draw only these tasks, encodings or task/encoding pairs. [default: all]",
        ),
    ] = None,
    marks: Annotated[
        list[int] | None, Option(metavar="N", help="Marks in a chart, from 4 to 12. [default: 5]")
    ] = None,
    min_difference: Annotated[
        list[float] | None,
        Option(
            "--min_difference",
            metavar="SHARE",
            help="The smallest difference that decides an answer, from 0.01 to 0.3 of the "
            "scale. [default: 0.15]",
        ),
    ] = None,
    size: Annotated[
        list[int] | None, Option(metavar="N", help="The longer side in pixels. [default: 512]")
    ] = None,
    workers: Annotated[
        int | None, Option(help="The number of processes. [default: one for each core]")
    ] = None,
    contact_sheet: Annotated[
        Path | None,
        Option("--contact_sheet", help="Also draw each pair's first chart into this PNG file."),
    ] = None,
    as_json: flags.Json = False,
) -> None:
    """Generate chart questions for `tellback run encqa --data`.

    Repeat --marks, --min_difference or --size to get several levels of difficulty.
    """
    run_command(tellback.charts, context, show_sections)
