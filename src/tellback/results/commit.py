"""`commit`, the only function that writes a result.

A result is all the stages of one checkpoint on one benchmark and data set. Its files are written
to a draft folder. Renaming that folder is the one step that makes the new result count, so a kill
at any moment leaves either the old result or the new one, whole.
"""

import logging
import shutil
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain, count
from pathlib import Path
from typing import Any

from tellback.results.folder import (
    CONFIG,
    INDEX,
    REPORT,
    STAGED_INDEX,
    STAGING,
    find_config_path,
    find_report_path,
    read_folder,
    serialise_index,
)
from tellback.results.locked_folder import (
    LockedFolder,
    find_package_versions,
    list_file_names,
    move_staged_files,
)
from tellback.results.record import TaskRecord
from tellback.results.samples import write_samples
from tellback.results.scored import Scored
from tellback.results.stored_items import write_items
from tellback.utils.files import (
    choose_earlier_path,
    file_digest,
    make_folder,
    write_json,
    write_text,
)

logger = logging.getLogger(__name__)

Texts = Mapping[str, str]  # the contents of files, by name
Records = Mapping[str, TaskRecord]  # by the label that each was given to `commit` with
# These kinds of file hold dates or paths, so they differ even where the result is the same.
_LOGS = ("results", "scores", "items")


@dataclass(frozen=True)
class StageFiles:
    """The contents of one stage's files."""

    scored: Scored
    samples: Iterable[Mapping[str, Any]]  # the rows of the samples file
    texts: Texts = field(default_factory=dict)
    harness_results: str | None = None  # the text of the harness's results file
    date: str | None = None  # in the names of the harness's two files
    # Each gives further texts, and may read the files that have been written before it.
    follow_ups: Sequence[Callable[[Records], Texts]] = ()


def commit(
    folder: LockedFolder,
    records: Sequence[TaskRecord],
    files: Mapping[str, StageFiles],
    *,
    outdated: Collection[str] = (),
    taken_over: Collection[str] = (),
    config: str | None = None,
) -> dict[str, TaskRecord]:
    """Saves the stages of one result, and returns their saved records by the labels given.

    `files` is by label, and a record without any keeps its saved files. The stages that these
    replace, their controls and the `outdated` labels move below earlier/, unless the new stages
    have all that they had. `taken_over` names files that belong to the latest result alone.
    `config` is the text of the folder's new settings file.
    """
    old = folder.index
    new = {record.label: folder.assign_labels(record) for record in records}
    replaced = _find_replaced(old.tasks, list(new.values()), outdated)
    kept = {
        label: record.replace(files={k: n for k, n in record.files.items() if n not in taken_over})
        for label, record in old.tasks.items()
        if label not in replaced
    }
    in_use = list_file_names([*kept.values(), *new.values()])
    draft = _Draft(folder.path, in_use, list_file_names(old.records) - in_use)
    try:
        for label, contents in files.items():
            new[label] = draft.add_stage(new[label], contents)
        for label, contents in files.items():
            for follow_up in contents.follow_ups:
                new[label] = draft.add_texts(new[label], follow_up(new))
        saved = {label: r.replace(status="complete", staging=None) for label, r in new.items()}
        tasks = {record.label: record for record in saved.values()}
        index = replace(
            old,
            tasks=kept | tasks,
            attempts=_drop_finished_attempts(old.attempts, list(tasks.values())),
            command=records[0].command,
            packages=find_package_versions(),
        )
        write_json(draft.path / STAGED_INDEX, serialise_index(index))
        if config is not None:
            write_text(draft.path / find_config_path(folder.path).name, config)
        if not all(_is_repeated(record, tasks.get(label)) for label, record in replaced.items()):
            _copy_to_earlier(folder, list(replaced.values()))
        if files:
            find_report_path(folder.path).unlink(missing_ok=True)
        draft.path.replace(folder.path / STAGING)
    finally:
        shutil.rmtree(draft.path, ignore_errors=True)
    folder.index = index
    move_staged_files(folder.path)
    return saved


def _find_replaced(
    saved: Mapping[str, TaskRecord], new: Sequence[TaskRecord], outdated: Collection[str]
) -> dict[str, TaskRecord]:
    """Returns the saved stages that have the label of a new or outdated stage, and their controls.
    An audit's control has no options, and stays for any run of its questions."""
    labels = {*(record.label for record in new), *outdated}
    return {
        label: record
        for label, record in saved.items()
        if label in labels or (record.control_of in labels and record.options)
    }


def _drop_finished_attempts(
    attempts: Mapping[str, TaskRecord], finished: Sequence[TaskRecord]
) -> dict[str, TaskRecord]:
    """Returns the attempts without those at the finished stages, or at preparing their result."""
    labels = {record.label for record in finished}
    return {
        label: attempt
        for label, attempt in attempts.items()
        if label not in labels and not (attempt.preparatory and attempt.is_of_result(finished[0]))
    }


class _Draft:
    """The folder into which a new result's files are written, under their final names."""

    def __init__(self, run_folder: Path, in_use: set[str], freed: set[str]) -> None:
        """Creates the temporary folder for a commit's files. `in_use` names the files of stages
        that stay, and `freed` those of replaced stages."""
        self.path = make_folder(run_folder / f"{STAGING}.partial")
        self._run_folder, self._in_use, self._freed = run_folder, in_use, freed

    def add_stage(self, record: TaskRecord, contents: StageFiles) -> TaskRecord:
        """Writes a stage's files, and returns its record with their names."""
        scored, suffix = contents.scored, f"_{contents.date}" if contents.date else ""
        samples = self._choose_path(f"samples_{record.task}{suffix}.jsonl", record.label)
        write_samples(samples, contents.samples, len(scored.docs))
        record = record.replace(files={"samples": samples.name}, staging=self.path)
        if contents.harness_results:
            name = f"results{suffix}.json"
            record = self._add_text(record, "results", name, contents.harness_results)
        record = self.add_texts(record, contents.texts)
        if scored.task.is_built_in:
            table = self._choose_path(f"items_{record.label}.jsonl.gz", record.label)
            write_items(table, scored, samples)
            record = record.replace(files=record.files | {"table": table.name})
        return record

    def add_texts(self, record: TaskRecord, texts: Texts) -> TaskRecord:
        """Writes further files of a stage, and returns its record with their names and digests."""
        for name, text in texts.items():
            record = self._add_text(record, Path(name).stem, name, text)
        return record

    def _add_text(self, record: TaskRecord, kind: str, name: str, text: str) -> TaskRecord:
        """Writes one text file, and returns the record with its name and digest under `kind`."""
        existing = self._run_folder / name
        is_unlisted = name not in self._in_use and name not in self._freed and existing.is_file()
        if is_unlisted and existing.read_bytes() == text.encode(errors="replace"):
            self._freed.add(name)  # it is this very file, from before the index was lost
        path = self._choose_path(name, record.label)
        write_text(path, text)
        return record.replace(
            files=record.files | {kind: path.name},
            file_digests=record.file_digests | {kind: file_digest(path)},
        )

    def _choose_path(self, name: str, label: str) -> Path:
        """Reserves a file name, with the label added if another stage or the user has that name."""
        stem, suffix = f"{Path(name).stem}_{label}", Path(name).suffix
        numbered = (f"{stem}-{number}{suffix}" for number in count(2))
        chosen = next(filter(self._is_free, chain([name, stem + suffix], numbered)))
        self._in_use.add(chosen)
        return self.path / chosen

    def _is_free(self, name: str) -> bool:
        """Returns whether a file name can be used without overwriting a file that must stay."""
        if name in self._in_use:
            return False
        return name in self._freed or not (self._run_folder / name).exists()


def _is_repeated(old: TaskRecord, new: TaskRecord | None) -> bool:
    """Returns whether the new stage has all that the old one has, including any edited file."""
    if new is None or old.tested_model != new.tested_model:
        return False
    if not (old.preparatory or old.options.items() <= new.options.items()):
        return False
    compared = {"provenance", "metrics", "asked_generation_kwargs"}
    if old.model_dump(mode="json", include=compared) != new.model_dump(
        mode="json", include=compared
    ):
        return False
    for kind in old.file_digests.keys() - _LOGS:
        path = old.file(kind)
        if path and path.exists() and file_digest(path) != new.file_digests.get(kind):
            return False
    return True


def _copy_to_earlier(folder: LockedFolder, replaced: Sequence[TaskRecord]) -> None:
    """Copies the whole result that these stages belong to into a run folder below earlier/. All
    the results that one command replaces share that folder."""
    saved = folder.index.tasks.values()
    result = [record for record in saved if any(map(record.is_of_result, replaced))]
    # A new folder is filled out of sight, so that a kill leaves no half of one below earlier/.
    target = folder.earlier or make_folder(folder.path / ".earlier.partial" / "result")
    if folder.earlier is None:
        if folder.previous_config:
            (target / CONFIG).write_bytes(folder.previous_config)
        if find_report_path(folder.path).exists():
            shutil.copy2(find_report_path(folder.path), target / REPORT)
    for name in list_file_names(result):
        with suppress(FileNotFoundError):
            shutil.copy2(folder.path / name, target / name)
    index = read_folder(target)
    index = replace(
        index,
        tasks=index.tasks | {record.label: record for record in result},
        command=result[-1].command,
        packages=index.packages or folder.index.packages,
    )
    write_json(target / INDEX, serialise_index(index))
    if folder.earlier is None:
        scored = next((record for record in result if not record.preparatory), result[0])
        name = scored.tested_model or scored.task
        folder.earlier = target.replace(choose_earlier_path(folder.path, name))
        target.parent.rmdir()
        logger.info("The results that this replaces are now in %s.", folder.earlier)
