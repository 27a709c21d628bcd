"""Find the finished tasks in run folders, and in the output of `lm_eval --log_samples`."""

import logging
import re
from dataclasses import dataclass
from pathlib import Path

from more_itertools import map_reduce

from tellback.models.record import ModelRecord
from tellback.results import kinds, migration
from tellback.results.folder import RunFolder, is_edited
from tellback.results.notes import notes_of
from tellback.results.record import TaskRecord
from tellback.results.samples import (
    Samples,
    check_count,
    first_document,
    read_samples,
    replies_digest,
)
from tellback.results.sweep_folder import run_folders
from tellback.tasks.documents import caption_id
from tellback.utils.arguments import parse_arguments
from tellback.utils.errors import InputError
from tellback.utils.files import digest
from tellback.utils.files.text import read_json
from tellback.utils.names import natural
from tellback.utils.records import DataFile
from tellback.utils.secrets import held

logger = logging.getLogger(__name__)

_DATE = re.compile(r"_(\d{4}-\d\d-\d\dT[\d.-]+)\.jsonl$")


@dataclass(frozen=True)
class Output:
    """One finished task on disk."""

    label: str
    entry: TaskRecord
    samples: Path

    @classmethod
    def of(cls, folder: RunFolder, label: str) -> "Output":
        return cls(label, folder.tasks[label], folder.file(label, "samples"))

    def file(self, kind: str) -> Path | None:
        """Another of its files, such as its captions."""
        name = self.entry.files.get(kind)
        return self.samples.with_name(Path(name).name) if name else None

    def read(self) -> Samples:
        """Its samples, if they are those that its run wrote."""
        samples = read_samples(DataFile(self.samples))
        check_count(self.samples, len(samples.docs), self.entry.n)
        recorded = self.entry.provenance
        captioned = (doc for doc in samples.docs if "caption" in doc.get("inputs", {}))
        read = {caption_id(doc): doc["inputs"]["caption"] for doc in captioned}
        has_other_captions = bool(read) and recorded.captions not in (None, digest(read))
        if has_other_captions or recorded.replies not in (None, replies_digest(samples.texts)):
            raise InputError(
                f"{self.samples}: its replies or captions are not those that its run stored. Run "
                "its command again to restore it. To score edited replies, copy the file to "
                "another folder."
            )
        return samples

    def is_edited(self, kind: str) -> bool:
        return is_edited(self.samples.parent, self.entry, kind)


def outputs_at(path: Path) -> list[list[Output]]:
    """The tasks of each run, in a samples file, a run's folder, or a folder of such folders."""
    if not path.exists():
        raise InputError(f"{path}: no such file or folder. Give a run's --output_path.")
    if path.is_file():
        return [[owner_of(path) or _stock_output(path)]]
    if folders := run_folders(path):
        return [complete_outputs(RunFolder(folder)) for folder in folders]
    ours = [p for p in sorted(path.rglob("samples_*.jsonl"), key=_in_order) if _stamp(p)]
    # A reader's folder holds the results of every captioner that it read.
    runs = map_reduce(map(_stock_output, ours), lambda o: (o.samples.parent, o.entry.tested_model))
    return [list({output.label: output for output in run}.values()) for run in runs.values()]


def _in_order(samples: Path) -> tuple[object, ...]:
    return natural(str(samples.parent)), samples.name


def owner_of(file: Path) -> Output | None:
    """The task of a run folder that wrote this file."""
    try:
        folder = RunFolder(file.parent)
    except InputError:  # some other program's run.json
        return None
    labels = [label for label, entry in folder.tasks.items() if file.name in entry.files.values()]
    return Output.of(folder, labels[0]) if labels else None


def complete_outputs(folder: RunFolder) -> list[Output]:
    for label, entry in folder.tasks.items():
        if entry.status != "complete" and not entry.preparatory:
            logger.warning("%s: %s is incomplete, and is left out.", folder.path, label)
    return [Output.of(folder, label) for label, e in folder.tasks.items() if e.status == "complete"]


def _stamp(samples: Path) -> str | None:
    doc = first_document(DataFile(samples))
    return doc["tellback"]["task"] if isinstance(doc, dict) and "tellback" in doc else None


def _stock_output(samples: Path) -> Output:
    task = _stamp(samples) or read_samples(DataFile(samples)).task  # which says what is wrong
    date = _DATE.search(samples.name)
    beside = next(samples.parent.glob(f"*_{date[1]}.json"), None) if date else None
    if beside is None:
        return Output(task, TaskRecord(task=task), samples)
    results = read_json(beside)
    config, called = results["configs"][task], results["config"]
    model = ModelRecord(
        name=results.get("model_name") or samples.parent.name,
        revisions={"pretrained": called["model_sha"]} if called.get("model_sha") else {},
        args=held(parse_arguments(called["model_args"], "model_args")),
        parameters=called.get("model_num_parameters"),
    )
    count = results.get("n-samples", {}).get(task, {}).get("effective")
    limit = [kinds.LIMIT(count=count, task=task)] if called.get("limit") else []
    entry = TaskRecord(
        task=task,
        options=config["metadata"].get("tellback", {}),
        generation_kwargs=config["generation_kwargs"],
        asked_generation_kwargs=config["metadata"].get("asked_generation_kwargs"),
        unfinished=config["metadata"].get("unfinished", {}),
        system_instruction=results.get("system_instruction"),
        model=model,
        n=count,
        typed_caveats=notes_of(migration.noted_file(config["metadata"])) + limit,
        captioner=config["metadata"].get("captioner"),
        caption_task=config["metadata"].get("caption_task"),
        caption_options=config["metadata"].get("caption_options"),
    )
    return Output(task, entry, samples)
