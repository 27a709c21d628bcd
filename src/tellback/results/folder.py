"""Reading a run folder and its index, `run.json`, and finding the run folders of a sweep."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain, count
from pathlib import Path

from pydantic import ValidationError

from tellback.models.record import IN_MEMORY
from tellback.results import migration
from tellback.results.record import TaskRecord
from tellback.utils.errors import InputError, join_few
from tellback.utils.files.text import read_json
from tellback.utils.names import natural_sort_key, parse_training_step

FORMAT_VERSION = 4
INDEX, REPORT, CONFIG = "run.json", "report.html", "config.yaml"
STAGING = ".commit"  # holds a new result, whose files are being moved into the run folder
STAGED_INDEX = ".index.json"  # under its final name, the staging folder would pass for a run
CONFIG_HEADING = (
    "# tellback wrote these settings. Repeat the run with: tellback run --config THIS_FILE"
)
_HOW_TO_RECOVER = (
    "If this is a run folder, delete that file and run the same command again; the replies in "
    "the folder replies/ will be reused."
)


@dataclass(frozen=True)
class RunFolder:
    """What a run folder's index said when it was read. Both mappings are by label."""

    path: Path
    tasks: dict[str, TaskRecord] = field(default_factory=dict)  # the stages of complete results
    attempts: dict[str, TaskRecord] = field(default_factory=dict)  # running or failed stages
    order: Sequence[str] = ()  # the labels, as the commands first named them
    command: str | None = None  # the latest
    packages: dict[str, str] = field(default_factory=dict)  # their versions

    @property
    def records(self) -> list[TaskRecord]:
        """The records of all stages: the finished ones, then the running or failed ones."""
        return [*self.tasks.values(), *self.attempts.values()]

    def find_results(
        self, benchmark: str | None = None, task: str | None = None, split: str | None = None
    ) -> list[TaskRecord]:
        """Returns the records of the matching stages, and raises if none matches or one is
        incomplete. `task` is a task's name, a label, or TASK@SET. Preparatory stages, such as
        captioning and the train split, count only if nothing else matches."""
        stages = self.tasks | {k: r for k, r in self.attempts.items() if k not in self.tasks}
        matching = [
            record
            for record in stages.values()
            if benchmark in (None, record.benchmark)
            and is_selected(record, task)
            and split in (None, record.options.get("split"))
        ]
        if not matching:
            wanted = task or benchmark or "any task"
            if split:
                wanted += f" on {split}"
            raise InputError(f"{self.path}: has no run of {wanted}, only {join_few(stages)}.")
        unborrowed = [record for record in matching if record.label == task]
        if unborrowed:  # a variant that borrows the task is named by its own label
            matching = [r for r in matching if r.benchmark == unborrowed[0].benchmark]
        matching = [record for record in matching if not record.preparatory] or matching
        incomplete = [record for record in matching if record.status != "complete"]
        if incomplete:
            raise build_incomplete_error(incomplete[0])
        return matching

    def find_result(
        self, benchmark: str | None, task: str | None = None, split: str | None = None
    ) -> TaskRecord:
        """Returns the one record that `find_results` gives, and raises if there are several."""
        records = self.find_results(benchmark, task, split)
        if len(records) > 1:
            raise build_ambiguity_error(self.path, records)
        return records[0]


def is_selected(record: TaskRecord, task: str | None) -> bool:
    """Returns whether a value of --task, which is a task's name, a label or TASK@SET, selects this
    stage. None selects every stage."""
    return task in (None, record.task, record.label, f"{record.task}@{record.data_set.name}")


def build_incomplete_error(record: TaskRecord) -> InputError:
    """Returns the error for a command that needs a result whose run failed or has not finished."""
    on_set = f" on {record.data_set.name}" if record.data_set.name else ""
    return InputError(
        f"{record.folder}: {record.label} is incomplete{on_set}. Run its command again to finish."
    )


def build_ambiguity_error(path: Path, records: Sequence[TaskRecord]) -> InputError:
    """Returns the error for a command that needs one result, where these several match."""
    names = [record.label for record in records]
    if len({record.data_set.name for record in records if record.task == records[0].task}) > 1:
        names = [f"{record.task}@{record.data_set.name}" for record in records]
    return InputError(
        f"{path}: holds several results ({join_few(names)}). Choose one with --task or --split."
    )


def read_folder(path: Path) -> RunFolder:
    """Reads a run folder's index, run.json. A folder without an index has no results."""
    staged = path / STAGING / STAGED_INDEX
    if staged.exists():  # its writer is still moving the files, or was killed
        with suppress(InputError):  # the writer has just moved it
            return read_index(staged, path, staging=staged.parent)
    if (path / INDEX).exists():
        return read_index(path / INDEX, path)
    return RunFolder(path)


def read_existing_folder(path: Path) -> RunFolder:
    """Reads a run folder's index, and raises if the path is not a run folder."""
    if (path / INDEX).is_file():
        return read_folder(path)
    if runs := sorted(index.parent for index in path.glob(f"*/{INDEX}")):
        raise InputError(f"{path}: holds several runs. Give one of {join_few(runs)}.")
    raise InputError(f"{path}: holds no {INDEX}. Give the --output_path of a tellback run.")


def read_index(file: Path, folder: Path, staging: Path | None = None) -> RunFolder:
    """Parses and validates a run.json of any format version, whose files are in `folder`."""
    try:
        index = read_json(file)
    except InputError:
        raise InputError(f"{file}: is damaged, and is not valid JSON. {_HOW_TO_RECOVER}") from None
    version = index.get("format_version") if isinstance(index, dict) else None
    if not isinstance(version, int) or not isinstance(index.get("tasks"), dict):
        raise InputError(f"{file}: is damaged, or was not written by tellback. {_HOW_TO_RECOVER}")
    if version > FORMAT_VERSION:
        raise InputError(f"{file}: has format {version}, from a later release. Upgrade tellback.")
    try:
        records = [r.replace(staging=staging) for r in migration.read_records(index, folder)]
    except ValidationError as error:
        problem = error.errors()[0]["msg"]
        raise InputError(f"{file}: is damaged ({problem}). {_HOW_TO_RECOVER}") from None
    return RunFolder(
        folder,
        tasks={record.label: record for record in records if record.status == "complete"},
        attempts={record.label: record for record in records if record.status != "complete"},
        order=list(index["tasks"]),
        command=index.get("command"),
        packages=index.get("packages", {}),
    )


def serialise_index(folder: RunFolder) -> dict[str, object]:
    """Returns the content of `run.json`. An attempt to replace a result is listed apart from it."""
    statuses = {record.status for record in folder.attempts.values()}
    stages = folder.attempts | folder.tasks
    labels = [label for label in dict.fromkeys([*folder.order, *stages]) if label in stages]
    replacing = [label for label in folder.attempts if label in folder.tasks]
    return {
        "format_version": FORMAT_VERSION,
        "status": next((s for s in ("running", "incomplete") if s in statuses), "complete"),
        "command": folder.command,
        "packages": folder.packages,
        "tasks": {label: stages[label].model_dump(exclude_unset=True) for label in labels},
        "replacements": {k: folder.attempts[k].model_dump(exclude_unset=True) for k in replacing},
    }


def _avoid_users_file(path: Path, signature: str) -> Path:
    """Returns `path`, or a numbered name if a file there lacks the signature that tellback writes
    at the start of its own."""

    def is_free_or_ours(candidate: Path) -> bool:
        """Returns whether the path is unused, or holds a file that tellback wrote."""
        with suppress(OSError), candidate.open("rb") as file:
            return signature.encode() in file.read(1000)
        return not candidate.exists()

    numbered = (path.with_stem(f"{path.stem}_{number}") for number in count(2))
    return next(filter(is_free_or_ours, chain([path], numbered)))


def find_report_path(folder: Path) -> Path:
    """Returns the path of the folder's report, which is never that of a file of the user's."""
    return _avoid_users_file(folder / REPORT, "<title>tellback: ")


def find_config_path(folder: Path) -> Path:
    """Returns the path of the folder's settings, which is never that of a file of the user's."""
    return _avoid_users_file(folder / CONFIG, CONFIG_HEADING)


def _list_subfolders(path: Path) -> list[Path]:
    """Returns the run folders directly below `path`, first those without a training step."""
    folders = (index.parent for index in path.glob(f"*/{INDEX}"))
    return sorted(
        folders,
        key=lambda folder: (
            parse_training_step(folder.name) is not None,
            natural_sort_key(folder.name),
        ),
    )


def _read_main_records(folder: Path) -> list[TaskRecord]:
    """Returns a folder's records without its controls, or none if its index cannot be read."""
    with suppress(InputError):  # whatever opens the folder will say what is wrong with it
        return [record for record in read_folder(folder).records if not record.control_of]
    return []


def read_sweep_members(path: Path) -> dict[str, list[TaskRecord]]:
    """Returns the records of each checkpoint that a sweep or a training run has put below this
    folder, by the name of its subfolder."""

    def is_of_a_checkpoint(record: TaskRecord, folder_name: str) -> bool:
        """Returns whether a sweep or a training loop wrote this record for a checkpoint."""
        if record.scored_from:
            return False
        is_in_training = record.model is not None and record.model.backend == IN_MEMORY
        return bool(record.name) or (is_in_training and record.tested_model == folder_name)

    members = {}
    for folder in _list_subfolders(path):
        records = _read_main_records(folder)
        if any(is_of_a_checkpoint(record, folder.name) for record in records):
            members[folder.name] = records
    return members


def _holds_a_run(path: Path) -> bool:
    """Returns whether the folder has an index with more than the control that an audit leaves."""
    with suppress(InputError):
        if records := read_folder(path).records:
            return not all(record.control_of for record in records)
    return (path / INDEX).exists()


def is_sweep_folder(path: Path) -> bool:
    """Returns whether the folder has checkpoints' run folders below it, and no run of its own."""
    return not _holds_a_run(path) and bool(read_sweep_members(path))


def find_run_folders(path: Path) -> list[Path]:
    """Returns the run folders that a path stands for: those below it, and the folder itself if it
    holds a run that they do not repeat."""
    if not _holds_a_run(path):
        return _list_subfolders(path)
    members = read_sweep_members(path)
    below = [path / name for name in members]
    if members:
        repeated = _identify_results(chain.from_iterable(members.values()))
        if _identify_results(_read_main_records(path)) <= repeated:
            return below
    return [path, *below]


def _identify_results(records: Iterable[TaskRecord]) -> set[tuple[str | None, ...]]:
    """Returns the task, the model and the digest of the replies of each complete stage."""
    complete = (record for record in records if record.status == "complete")
    return {(r.task, r.model.identity if r.model else None, r.provenance.replies) for r in complete}
