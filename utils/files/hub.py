"""Files of a data set on the hub, fetched into the cache.

The hub's client restarts a broken download from zero, and these files take gigabytes.
"""

import shutil
import zipfile
import zlib
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath

import requests
from tenacity import retry, retry_if_exception_type, stop_after_attempt, wait_exponential
from tqdm import tqdm

from tellback.utils.errors import RunError
from tellback.utils.files import file_digest, git_blob_id, make_folder, replacing

_BROKEN_OFF = (requests.ConnectionError, requests.Timeout, requests.exceptions.ChunkedEncodingError)


@dataclass(frozen=True)
class HubFile:
    repository: str
    revision: str
    name: str
    size: int
    checksum: str  # the SHA-256 of a large file, or else its git blob id

    @property
    def url(self) -> str:
        from huggingface_hub import hf_hub_url

        return hf_hub_url(self.repository, self.name, repo_type="dataset", revision=self.revision)


def list_files(repository: str) -> list[HubFile]:
    from huggingface_hub import HfApi

    try:
        found = HfApi().dataset_info(repository, files_metadata=True, timeout=30)
    except Exception as error:  # the library raises many unrelated types
        cause = str(error).strip().split("\n")[0]
        raise RunError(f"Could not list {repository} on the hub ({cause}).") from None
    return [
        HubFile(
            repository,
            str(found.sha),
            file.rfilename,
            file.size or 0,
            file.lfs.sha256 if file.lfs else str(file.blob_id),
        )
        for file in found.siblings or []
    ]


def fetch(file: HubFile, folder: Path) -> Path:
    """Download a file into the folder, resuming an earlier attempt."""
    path = make_folder(folder) / f"{file.checksum}-{PureWindowsPath(file.name).name}"
    if path.is_file():
        return path
    part = path.with_name(f"{path.name}.part")
    try:
        _download_the_rest(file, part)
    except requests.RequestException as error:
        cause = type(error).__name__ if error.response is None else error.response.status_code
        raise RunError(
            f"Could not download {file.name} of {file.repository} ({cause}). What has arrived is "
            "kept, so the same command goes on from there."
        ) from None
    if (file_digest if len(file.checksum) == 64 else git_blob_id)(part) != file.checksum:
        part.unlink()
        raise RunError(f"{file.name} of {file.repository} arrived damaged. Run the command again.")
    return part.replace(path)


@retry(
    retry=retry_if_exception_type(_BROKEN_OFF),
    stop=stop_after_attempt(4),
    wait=wait_exponential(0.25),
    reraise=True,
)
def _download_the_rest(file: HubFile, part: Path) -> None:
    from huggingface_hub import get_token

    with part.open("ab") as stream:
        if (start := stream.tell()) >= file.size:
            return
        headers = {"Range": f"bytes={start}-", "Accept-Encoding": "identity"}
        headers |= {"Authorization": f"Bearer {token}"} if (token := get_token()) else {}
        with requests.get(file.url, headers=headers, stream=True, timeout=30) as response:
            response.raise_for_status()
            if response.status_code != 206:  # it sends the whole file
                stream.truncate(start := 0)
            with tqdm(
                total=file.size,
                initial=start,
                desc=file.name,
                unit="B",
                unit_scale=True,
                disable=None,
            ) as bar:
                for chunk in response.iter_content(1 << 16):
                    bar.update(stream.write(chunk))


def unpack(archive: Path, folder: Path, suffixes: Collection[str]) -> None:
    """Extract the files with these suffixes, each under its base name.

    No path, link or permission in the archive is used, so nothing can land outside the folder.
    """
    try:
        with zipfile.ZipFile(archive) as opened:
            named = ((PureWindowsPath(member.filename), member) for member in opened.infolist())
            members = [
                (folder / name.name, member)
                for name, member in named
                if name.suffix.lower() in suffixes and name.name[0] != "." and not member.is_dir()
            ]
            check_room(
                folder, sum(member.file_size for path, member in members if not path.exists())
            )
            for path, member in tqdm(
                members, desc="Unpacking", unit="file", leave=False, disable=None
            ):
                if not path.exists():
                    with opened.open(member) as source, replacing(path) as target:
                        shutil.copyfileobj(source, target)
                elif path.stat().st_size != member.file_size:
                    raise RunError(f"{archive}: two different files are both named {path.name}.")
    except (zipfile.BadZipFile, zlib.error) as error:
        raise RunError(f"{archive}: not a readable archive ({error}).") from None


def check_room(folder: Path, needed: int) -> None:
    if needed > (free := shutil.disk_usage(make_folder(folder)).free):
        raise RunError(
            f"{folder} needs {spelled_size(needed)} more, and its disk has {spelled_size(free)} "
            "free. Set TELLBACK_CACHE to a folder on a larger disk."
        )


def spelled_size(size: int) -> str:
    return str(tqdm.format_sizeof(size, "B"))
