"""`tellback demo`: runs small real models on small generated data sets."""

from pathlib import Path

from more_itertools import map_reduce

from tellback.commands.analyse import report, table
from tellback.commands.run import run
from tellback.demo import sets
from tellback.results import kinds
from tellback.results.commit import commit
from tellback.results.folder import REPORT
from tellback.results.locked_folder import lock_folder
from tellback.results.notes import add_notes, deduplicate_notes
from tellback.runner.result import Result
from tellback.tasks.encqa.charts.command import charts

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
READER = "google/flan-t5-base"
_CELLS = [
    f"{task}/{encoding}"
    for task in ("retrieve_value", "find_extrema", "filter_values", "find_anomaly")
    for encoding in ("length", "area", "shape")
]
DISCLAIMER = (
    "These are demo sets, not the benchmarks: drawn charts, scenes and clips with computed "
    "labels, and two photographs with model-labelled questions. Their numbers show that the "
    "pipeline works, and nothing more."
)
_SYNTHETIC = (
    "This set is synthetic: its gold scores count the faults that were drawn into each image."
)


def run_demo(folder: Path, device: str | None = None) -> list[Result]:
    """Generates the demo's data in `folder`, runs five benchmarks on it and writes the report."""
    chart_set = charts(output_path=folder / "data" / "charts.parquet", per_cell=1, cells=_CELLS)
    captions = {"max_gen_toks": 96}  # the reader takes 512 tokens in all
    results = run(
        ["captionqa", "encqa", "video", "claims", "crai"],
        task=["crai_dimensions", "claims"],  # this reader cannot write a list, for claims_made
        data={
            "captionqa": sets.write_captionqa(folder / "data" / "captionqa"),
            "encqa": Path(chart_set["files"]["charts"]),
            "video": sets.write_video(folder / "data" / "video"),
            "claims": sets.write_claims(folder / "data" / "claims"),
            "crai": sets.write_crai(folder / "data" / "crai"),
        },
        # Replies are kept short for speed, so a few may be unfinished. A footnote counts them.
        options={
            "name": "demo",
            "culture": "geometric folk-art",
            "frames": 2,
            "expected": True,
            "allow_unfinished": True,
        },
        model_args={"pretrained": MODEL, "dtype": "float32"},
        processor_args={"do_image_splitting": False},  # 64 tokens an image, not about 860
        reader_args={"pretrained": READER},
        gen_kwargs={"max_gen_toks": 8}
        | dict.fromkeys(("captionqa_caption", "video_caption", "claims_caption"), captions),
        batch_size=4,
        device=device,
        calibrate=True,
        report=False,
        output_path=folder / "run",
    )
    assert isinstance(results, list)
    _mark_as_demo(folder / "run")
    page = report(folder / "run", output_path=folder / "run" / REPORT, include_private_data=True)
    board = table(folder / "run", columns="headline")
    for result in results:
        result["table"] = board
        add_notes(result, [kinds.DEMO()], first=True)
        result["files"] = {"report": str(page)}
    add_notes(results[-1]["calibration"], [_SYNTHETIC], first=True)
    return results


def _mark_as_demo(path: Path) -> None:
    """Commits each result in a run folder again, with the note that it is on a demo set."""
    with lock_folder(path) as folder:
        for records in map_reduce(folder.index.tasks.values(), lambda r: r.benchmark).values():
            marked = []
            for record in records:
                caveats = deduplicate_notes([kinds.DEMO(), *record.typed_caveats])
                sentences = list(map(str, caveats))
                notes = list(dict.fromkeys([sentences[0], *record.notes]))
                marked.append(record.replace(typed_caveats=caveats, caveats=sentences, notes=notes))
            commit(folder, marked, {})
