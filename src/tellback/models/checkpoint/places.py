"""A folder on this machine or a repository on the hub, read in the same way."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, NamedTuple, Self

from tellback.utils.errors import InputError, RunError, join_few
from tellback.utils.files.text import read_json
from tellback.utils.secrets import unwrap_secrets

CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
_MAX_DEPTH = 4  # folders, which also ends a loop of links


@dataclass(frozen=True)
class Place:
    """A local folder or a hub repository at one commit, with the list of its files."""

    name: str  # of the folder or the repository
    files: tuple[str, ...] = field(compare=False)  # in it and below it, with / between folders
    commit: str | None = None  # on the hub
    subfolder: str = ""  # of the repository
    access: Mapping[str, Any] = field(default_factory=dict, compare=False)  # the token and cache

    @classmethod
    def from_folder(cls, folder: Path) -> Self:
        """Builds a `Place` for a local folder, with the list of its files."""
        return cls(str(folder), tuple(_walk_files(folder)))

    def __str__(self) -> str:
        """Returns the folder's path or the hub repository's name, for messages."""
        return f"{self.name}/{self.subfolder}" if self.subfolder else self.name

    def descend(self, folder: str) -> Self:
        """Returns a `Place` for a subfolder of this folder or hub repository."""
        if not (folder := folder.strip("/")):
            return self
        if self.commit is None:
            return self.from_folder(Path(self.name, folder))
        files = (f.removeprefix(f"{folder}/") for f in self.files if f.startswith(f"{folder}/"))
        return replace(self, files=tuple(files), subfolder=f"{self.subfolder}/{folder}".strip("/"))

    def match_files(self, *patterns: str) -> list[str]:
        """Returns the top-level files whose names match any of the glob patterns."""
        top_level = (file for file in self.files if "/" not in file)
        return [file for file in top_level if any(fnmatch(file, pattern) for pattern in patterns)]

    def get_files(self, names: Iterable[str]) -> "list[File]":
        """Returns a `File` in this folder or repository for each name, without downloading."""
        return [File(self, name) for name in names]

    def path(self, file: str) -> Path:
        """Returns a file's local path. A file on the hub is downloaded first."""
        if self.commit is None:
            return Path(self.name, file)
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download(self.name, file, **self.arguments))

    def read_json(self, file: str) -> dict[str, Any]:
        """Returns the contents of a JSON file, or an empty dict if there is no such file."""
        content = read_json(self.path(file)) if file in self.files else {}
        return content if isinstance(content, dict) else {}

    def has_on_disk(self, file: str) -> bool:
        """Returns whether a file needs no download: it is local, or in the hub's cache."""
        if self.commit is None:
            return True
        from huggingface_hub import try_to_load_from_cache

        whole, cache = f"{self.subfolder}/{file}".lstrip("/"), self.access.get("cache_dir")
        return isinstance(try_to_load_from_cache(self.name, whole, cache, self.commit), str)

    @property
    def arguments(self) -> dict[str, Any]:
        """The keywords for `from_pretrained`, pinned to a commit since a branch could move."""
        where = {"revision": self.commit, "subfolder": self.subfolder}
        return dict(unwrap_secrets(self.access)) | {k: value for k, value in where.items() if value}

    def link(self, files: list[str], folder: Path) -> None:
        """Symlinks these files into `folder`, for a loader that takes every file in a folder."""
        folder.mkdir(exist_ok=True)
        for file in files:
            (folder / file).unlink(missing_ok=True)
            (folder / file).symlink_to(self.path(file).absolute())


class File(NamedTuple):
    place: Place
    name: str

    @property
    def path(self) -> Path:
        """The file's local path. A file on the hub is downloaded first."""
        return self.place.path(self.name)

    def __str__(self) -> str:
        """Returns FOLDER/NAME, or REPOSITORY/NAME for a file on the hub."""
        return f"{self.place}/{self.name}"


def find_place(
    key: str, name: str, revision: str | None, args: Mapping[str, Any], flag: str
) -> Place:
    """Returns the local folder or the hub repository `name`, which the argument `key` gives."""
    subfolder = str(args.get("subfolder") or "") if key == "pretrained" else ""
    if (folder := Path(name).expanduser()).exists():
        return Place.from_folder(folder / subfolder)
    access = {option: args[option] for option in ("token", "cache_dir") if args.get(option)}
    if args.get("download_dir"):  # vLLM's name for it
        access["cache_dir"] = args["download_dir"]
    candidates = [args["gguf_file"]] if args.get("gguf_file") else []
    if key in ("processor", "tokenizer"):
        candidates.append(TOKENIZER_CONFIG)
    try:
        return _find_on_hub(
            name, revision, subfolder, access, [*candidates, CONFIG, ADAPTER_CONFIG]
        )
    except Exception as error:  # the hub client's errors share no base class
        from huggingface_hub.errors import HfHubHTTPError

        causes = (error, error.__cause__)
        refused = any(isinstance(cause, HfHubHTTPError | ValueError) for cause in causes)
        siblings = (
            sorted(p for p in folder.parent.glob("*") if p.is_dir()) if folder.parent.name else []
        )
        raise (InputError if refused or siblings else RunError)(
            f"{key}={name} in {flag} is not a folder here, and the hub did not give it "
            f"({type(error).__name__}). Check the name, the revision and your access."
            + (f" These folders exist: {join_few(siblings)}." if siblings else "")
        ) from None


def _find_on_hub(
    name: str, revision: str | None, subfolder: str, access: Mapping[str, Any], tried: list[str]
) -> Place:
    """Returns a hub repository at its current commit, which is read from the first of the files
    `tried` that it has. That also works from the cache, without a network."""
    from huggingface_hub import errors, hf_hub_download, list_repo_files

    auth = dict(unwrap_secrets(access))
    try:
        file = hf_hub_download(name, tried[0], subfolder=subfolder, revision=revision, **auth)
    except errors.EntryNotFoundError:
        if not tried[1:]:
            raise
        return _find_on_hub(name, revision, subfolder, access, tried[1:])
    snapshot = next(folder for folder in Path(file).parents if folder.parent.name == "snapshots")
    try:
        files = list_repo_files(name, revision=snapshot.name, token=auth.get("token"))
    except Exception:  # without a network, a loader has only what was downloaded
        files = list(_walk_files(snapshot))
    return Place(name, tuple(sorted(files)), snapshot.name, access=access).descend(subfolder)


def _walk_files(root: Path) -> Iterator[str]:
    """Yields the relative paths of the files in and below a folder, except hidden ones."""
    for folder, subfolders, files in os.walk(root, followlinks=True):
        parts = Path(folder).relative_to(root).parts
        subfolders[:] = sorted(
            n for n in subfolders if len(parts) < _MAX_DEPTH and not n.startswith(".")
        )
        yield from ("/".join([*parts, file]) for file in sorted(files) if not file.startswith("."))
