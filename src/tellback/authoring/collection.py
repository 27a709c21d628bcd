"""A user's folder of clips or images, with any reference captions."""

from dataclasses import dataclass
from pathlib import Path

from more_itertools import map_reduce

from tellback.captions.earlier import load_earlier
from tellback.models.video import VideoInput
from tellback.tasks.documents import Doc
from tellback.utils.errors import InputError, first_few
from tellback.utils.media.clips import Sampling
from tellback.utils.media.frames import VIDEO_SUFFIXES

_IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".tif", ".tiff", ".avif", ".gif")


@dataclass(frozen=True)
class Collection:
    is_video: bool
    files: dict[str, Path]  # by id: the path below the folder, without its suffix
    references: dict[str, str]
    notes: list[str]

    @property
    def noun(self) -> str:
        return "video" if self.is_video else "image"

    def items(self, sampling: Sampling, mode: VideoInput) -> list[Doc]:
        """With the inputs that a captioning task's documents have."""
        shown = {"sampling": vars(sampling), "video_input": mode}
        return [
            {"id": name}
            | {
                "inputs": {"video": str(path), **shown}
                if self.is_video
                else {"images": [str(path)]}
            }
            for name, path in self.files.items()
        ]


def collect(folder: Path, references: Path | None) -> Collection:
    paths = [path for path in sorted(folder.rglob("*")) if not path.name.startswith(".")]
    clips = [path for path in paths if path.suffix.lower() in VIDEO_SUFFIXES]
    images = [path for path in paths if path.suffix.lower() in _IMAGE_SUFFIXES]
    if bool(clips) == bool(images):
        found = "both clips and images" if clips else "no clips or images"
        raise InputError(
            f"{folder}: holds {found}. Give a folder that holds only images or only clips."
        )
    named = map_reduce(
        clips or images, lambda p: "_".join(p.relative_to(folder).with_suffix("").parts)
    )
    if clashing := [name for name, same in named.items() if len(same) > 1]:
        raise InputError(f"{folder}: several files are named {first_few(clashing)}. Rename them.")
    files = {name: same[0].absolute() for name, same in named.items()}
    if references is None:
        return Collection(bool(clips), files, {}, [])
    texts = load_earlier(references).texts
    keys = {n: next((k for k in (n, path.name) if k in texts), None) for n, path in files.items()}
    matched = {name: texts[key].strip() for name, key in keys.items() if key}
    if not matched:
        raise InputError(
            f"{references}: no id is the name of a file in {folder}. Use the files' names as the "
            "ids."
        )
    lacking = [name for name in files if name not in matched]
    note = f"{len(lacking)} item(s) have no reference caption: {first_few(lacking)}."
    return Collection(bool(clips), files, matched, [note] if lacking else [])
