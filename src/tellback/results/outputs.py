"""Finds the finished tasks in run folders, and in the output of `lm_eval --log_samples`."""

import logging
import re
from pathlib import Path

from more_itertools import map_reduce

from tellback.models.record import ModelRecord
from tellback.results import migration
from tellback.results.folder import RunFolder, build_incomplete_error, find_run_folders, read_folder
from tellback.results.notes import parse_notes
from tellback.results.record import TaskRecord
from tellback.results.samples import check_item_count, read_first_document, read_samples
from tellback.tasks.documents import Sample, collect_input_captions
from tellback.utils.arguments import parse_arguments_unchecked
from tellback.utils.errors import InputError
from tellback.utils.files import digest
from tellback.utils.files.text import read_json
from tellback.utils.names import natural_sort_key
from tellback.utils.records import DataFile
from tellback.utils.secrets import sanitize_arguments, sanitize_value

logger = logging.getLogger(__name__)

# The keys of a record that a task keeps in its metadata under the stock command.
METADATA_KEYS = (
    *("answered_by", "asked_generation_kwargs", "unfinished", "captioner", "caption_task"),
    *("caption_options", "captions_file", "earlier_stages", "limit"),
)
_DATE = re.compile(r"_(\d{4}-\d\d-\d\dT[\d.-]+)\.jsonl$")


def load_samples(record: TaskRecord) -> list[Sample]:
    """Reads a task's samples. Raises if they are not those that its run wrote."""
    samples, stored = read_samples(DataFile(record.samples)), record.provenance
    check_item_count(record.samples, len(samples), record.n)
    captions = collect_input_captions(sample.doc for sample in samples)
    has_other_captions = bool(captions) and stored.captions not in (None, digest(captions))
    texts = {sample.doc["id"]: sample.texts for sample in samples}
    if has_other_captions or stored.replies not in (None, digest(texts)):
        raise InputError(
            f"{record.samples}: its replies or captions are not those that its run stored. Run "
            "its command again to restore it. To score edited replies, copy the file to another "
            "folder."
        )
    migration.upgrade_samples(record, samples)
    return samples


def find_saved_runs(path: Path) -> list[list[TaskRecord]]:
    """Returns each run's records, from a samples file, a run folder or a folder of those."""
    if not path.exists():
        raise InputError(f"{path}: no such file or folder. Give a run's --output_path.")
    if path.is_file():
        if (owner := find_owning_record(path)) is None:
            return [[_read_stock_record(path)]]
        records = read_folder(owner.folder).tasks.values()
        return [[owner, *(record for record in records if record.control_of == owner.label)]]
    if folders := find_run_folders(path):
        return [list_complete_records(read_folder(folder)) for folder in folders]
    files = [file for file in path.rglob("samples_*.jsonl") if _read_task_name(file)]
    files.sort(key=lambda file: (natural_sort_key(str(file.parent)), file.name))
    # A reader's folder holds the results of every captioner that it read.
    runs = map_reduce(map(_read_stock_record, files), lambda r: (r.folder, r.tested_model))
    return [list({record.label: record for record in run}.values()) for run in runs.values()]


def find_owning_record(file: Path) -> TaskRecord | None:
    """Returns the record of the stage that wrote this file, if the file lies in a run folder."""
    try:
        folder = read_folder(file.parent)
    except InputError:  # some other program's run.json
        return None
    owners = [record for record in folder.records if file.name in record.files.values()]
    if owners and owners[0].status != "complete":
        raise build_incomplete_error(owners[0])
    return owners[0] if owners else None


def list_complete_records(folder: RunFolder) -> list[TaskRecord]:
    """Returns the records of a folder's saved stages, and logs those that have no result yet."""
    for label, attempt in folder.attempts.items():
        if label not in folder.tasks and not attempt.preparatory:
            logger.warning("%s: %s is incomplete, and is left out.", folder.path, label)
    return list(folder.tasks.values())


def _read_task_name(samples: Path) -> str | None:
    """Returns the task of a samples file, or None if no tellback task wrote the file."""
    doc = read_first_document(DataFile(samples))
    return doc["tellback"]["task"] if isinstance(doc, dict) and "tellback" in doc else None


def _read_stock_record(samples: Path) -> TaskRecord:
    """Builds a record from a samples file of the stock `lm_eval` and its results file."""
    # For any other file, `read_samples` raises an error that says what is wrong.
    task = _read_task_name(samples) or read_samples(DataFile(samples))[0].doc["tellback"]["task"]
    date = _DATE.search(samples.name)
    results_file = next(samples.parent.glob(f"*_{date[1]}.json"), None) if date else None
    known = {"task": task, "files": {"samples": samples.name}}
    if results_file is None:
        return migration.parse_record(known, task, samples.parent)
    results = read_json(results_file)
    config, arguments = results["configs"][task], results["config"]
    model = ModelRecord(
        name=sanitize_value("model", results.get("model_name") or samples.parent.name),
        backend=arguments["model"] if isinstance(arguments.get("model"), str) else None,
        revisions={"pretrained": arguments["model_sha"]} if arguments.get("model_sha") else {},
        args=sanitize_arguments(parse_arguments_unchecked(arguments["model_args"], "model_args")),
        parameters=arguments.get("model_num_parameters"),
    )
    count = results.get("n-samples", {}).get(task, {}).get("effective")
    limit = count if arguments.get("limit") else None
    metadata = migration.upgrade_stock_metadata(config["metadata"], task, limit)
    stored = {key: metadata[key] for key in METADATA_KEYS if key in metadata} | {
        "version": metadata.get("version"),
        "options": metadata.get("tellback", {}),
        "generation_kwargs": sanitize_arguments(config["generation_kwargs"]),
        "system_instruction": results.get("system_instruction"),
        "model": model,
        "n": count,
        "typed_caveats": parse_notes(metadata),
    }
    return migration.parse_record(stored | known, task, samples.parent)
