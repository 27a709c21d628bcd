"""A folder on this machine or a repository on the hub, read in the same way."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, Self

from tellback.utils.errors import InputError, RunError, first_few
from tellback.utils.files.text import read_json
from tellback.utils.secrets import revealed

CONFIG, ADAPTER_CONFIG, TOKENIZER_CONFIG = (
    "config.json",
    "adapter_config.json",
    "tokenizer_config.json",
)
_DEEPEST = 4  # folders, which also ends a loop of links


@dataclass(frozen=True)
class Place:
    name: str  # of the folder or the repository
    files: tuple[str, ...] = field(compare=False)  # in it and below it, with / between folders
    commit: str | None = None  # on the hub
    subfolder: str = ""  # of the repository
    access: Mapping[str, Any] = field(default_factory=dict, compare=False)  # the token and cache

    @classmethod
    def at(cls, folder: Path) -> Self:
        return cls(str(folder), tuple(_walked(folder)))

    def __str__(self) -> str:
        return f"{self.name}/{self.subfolder}" if self.subfolder else self.name

    def below(self, folder: str) -> Self:
        if not (folder := folder.strip("/")):
            return self
        if self.commit is None:
            return self.at(Path(self.name, folder))
        files = (f.removeprefix(f"{folder}/") for f in self.files if f.startswith(f"{folder}/"))
        return replace(self, files=tuple(files), subfolder=f"{self.subfolder}/{folder}".strip("/"))

    def matching(self, *patterns: str) -> list[str]:
        """Its own files with such names, without those of the folders below it."""
        own = (file for file in self.files if "/" not in file)
        return [file for file in own if any(fnmatch(file, pattern) for pattern in patterns)]

    def path(self, file: str) -> Path:
        """A file from the hub is downloaded first."""
        if self.commit is None:
            return Path(self.name, file)
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download(self.name, file, **self.arguments))

    def settings(self, file: str) -> dict[str, Any]:
        """The contents of a JSON file, or nothing if there is no such file."""
        found = read_json(self.path(file)) if file in self.files else {}
        return found if isinstance(found, dict) else {}

    def has_on_disk(self, file: str) -> bool:
        if self.commit is None:
            return True
        from huggingface_hub import try_to_load_from_cache

        whole, cache = f"{self.subfolder}/{file}".lstrip("/"), self.access.get("cache_dir")
        return isinstance(try_to_load_from_cache(self.name, whole, cache, self.commit), str)

    @property
    def arguments(self) -> dict[str, Any]:
        """What `from_pretrained` needs beside its name. A branch could move, so it is a commit."""
        where = {"revision": self.commit, "subfolder": self.subfolder}
        return dict(revealed(self.access)) | {k: value for k, value in where.items() if value}

    def link(self, files: list[str], folder: Path) -> None:
        """Shows a loader these files alone, where it would take whatever lies in a folder."""
        folder.mkdir(exist_ok=True)
        for file in files:
            (folder / file).unlink(missing_ok=True)
            (folder / file).symlink_to(self.path(file).absolute())


def find_place(
    key: str, name: str, revision: str | None, args: Mapping[str, Any], flag: str
) -> Place:
    """The place that the argument `key` names."""
    subfolder = str(args.get("subfolder") or "") if key == "pretrained" else ""
    if (folder := Path(name).expanduser()).exists():
        return Place.at(folder / subfolder)
    access = {option: args[option] for option in ("token", "cache_dir") if args.get(option)}
    if args.get("download_dir"):  # vLLM's name for it
        access["cache_dir"] = args["download_dir"]
    first_files = [args["gguf_file"]] if args.get("gguf_file") else []
    first_files += [TOKENIZER_CONFIG] if key in ("processor", "tokenizer") else []
    try:
        return _on_hub(name, revision, subfolder, access, [*first_files, CONFIG, ADAPTER_CONFIG])
    except Exception as error:  # the hub client's errors share no base class
        from huggingface_hub.errors import HfHubHTTPError

        causes = (error, error.__cause__)
        refused = any(isinstance(cause, HfHubHTTPError | ValueError) for cause in causes)
        beside = (
            sorted(p for p in folder.parent.glob("*") if p.is_dir()) if folder.parent.name else []
        )
        raise (InputError if refused or beside else RunError)(
            f"{key}={name} in {flag} is not a folder here, and the hub did not give it "
            f"({type(error).__name__}). Check the name, the revision and your access."
            + (f" These folders exist: {first_few(beside)}." if beside else "")
        ) from None


def _on_hub(
    name: str, revision: str | None, subfolder: str, access: Mapping[str, Any], tried: list[str]
) -> Place:
    """The first small file that the repository has tells its commit, also without a network."""
    from huggingface_hub import errors, hf_hub_download, list_repo_files

    given = dict(revealed(access))
    try:
        file = hf_hub_download(name, tried[0], subfolder=subfolder, revision=revision, **given)
    except errors.EntryNotFoundError:
        if not tried[1:]:
            raise
        return _on_hub(name, revision, subfolder, access, tried[1:])
    snapshot = next(folder for folder in Path(file).parents if folder.parent.name == "snapshots")
    try:
        files = list_repo_files(name, revision=snapshot.name, token=given.get("token"))
    except Exception:  # without a network, a loader has only what was downloaded
        files = list(_walked(snapshot))
    return Place(name, tuple(sorted(files)), snapshot.name, access=access).below(subfolder)


def _walked(root: Path) -> Iterator[str]:
    for folder, below, files in os.walk(root, followlinks=True):
        parts = Path(folder).relative_to(root).parts
        below[:] = sorted(n for n in below if len(parts) < _DEEPEST and not n.startswith("."))
        yield from ("/".join([*parts, file]) for file in sorted(files) if not file.startswith("."))
