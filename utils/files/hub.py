"""Resumable downloads of a data set's files, which the hub's client would restart from zero."""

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
from tellback.utils.files import compute_git_blob_id, file_digest, make_folder, open_atomically

_RETRYABLE = (requests.ConnectionError, requests.Timeout, requests.exceptions.ChunkedEncodingError)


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


def list_hub_files(repository: str) -> list[HubFile]:
    """Lists the files of a Hugging Face data set, with their sizes and checksums."""
    from huggingface_hub import HfApi

    try:
        info = HfApi().dataset_info(repository, files_metadata=True, timeout=30)
    except Exception as error:  # the library raises many unrelated types
        cause = str(error).strip().split("\n")[0]
        raise RunError(f"Could not list {repository} on the hub ({cause}).") from None
    return [
        HubFile(
            repository,
            str(info.sha),
            file.rfilename,
            file.size or 0,
            file.lfs.sha256 if file.lfs else str(file.blob_id),
        )
        for file in info.siblings or []
    ]


def download_hub_file(file: HubFile, folder: Path) -> Path:
    """Downloads a file into the folder, resuming an earlier attempt, and verifies its checksum."""
    path = make_folder(folder) / f"{file.checksum}-{PureWindowsPath(file.name).name}"
    if path.is_file():
        return path
    part = path.with_name(f"{path.name}.part")
    try:
        _resume_download(file, part)
    except requests.RequestException as error:
        cause = type(error).__name__ if error.response is None else error.response.status_code
        raise RunError(
            f"Could not download {file.name} of {file.repository} ({cause}). What has arrived is "
            "kept, so the same command goes on from there."
        ) from None
    checksum = file_digest(part) if len(file.checksum) == 64 else compute_git_blob_id(part)
    if checksum != file.checksum:
        part.unlink()
        raise RunError(f"{file.name} of {file.repository} arrived damaged. Run the command again.")
    return part.replace(path)


@retry(
    retry=retry_if_exception_type(_RETRYABLE),
    stop=stop_after_attempt(4),
    wait=wait_exponential(0.25),
    reraise=True,
)
def _resume_download(file: HubFile, part: Path) -> None:
    from huggingface_hub import get_token

    with part.open("ab") as stream:
        if (start := stream.tell()) >= file.size:
            return
        headers = {"Range": f"bytes={start}-", "Accept-Encoding": "identity"}
        if token := get_token():
            headers["Authorization"] = f"Bearer {token}"
        with requests.get(file.url, headers=headers, stream=True, timeout=30) as response:
            response.raise_for_status()
            if response.status_code != 206:  # the server ignored the range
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


def extract_zip(archive: Path, folder: Path, suffixes: Collection[str]) -> None:
    """Extracts the files with these suffixes from a zip archive, each under its base name.

    No path, link or permission in the archive is used, so nothing can land outside the folder.
    """
    try:
        with zipfile.ZipFile(archive) as zip_file:
            members = []
            for member in zip_file.infolist():
                name = PureWindowsPath(member.filename)
                if name.suffix.lower() in suffixes and name.name[0] != "." and not member.is_dir():
                    members.append((folder / name.name, member))
            needed = sum(member.file_size for path, member in members if not path.exists())
            check_disk_space(folder, needed)
            progress = tqdm(members, desc="Unpacking", unit="file", leave=False, disable=None)
            for path, member in progress:
                if not path.exists():
                    with zip_file.open(member) as source, open_atomically(path) as target:
                        shutil.copyfileobj(source, target)
                elif path.stat().st_size != member.file_size:
                    raise RunError(f"{archive}: two different files are both named {path.name}.")
    except (zipfile.BadZipFile, zlib.error) as error:
        raise RunError(f"{archive}: not a readable archive ({error}).") from None


def check_disk_space(folder: Path, needed: int) -> None:
    if needed > (free := shutil.disk_usage(make_folder(folder)).free):
        raise RunError(
            f"{folder} needs {format_byte_size(needed)} more, and its disk has "
            f"{format_byte_size(free)} free. Set TELLBACK_CACHE to a folder on a larger disk."
        )


def format_byte_size(size: int) -> str:
    return str(tqdm.format_sizeof(size, "B"))
