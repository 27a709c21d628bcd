"""Sets of images or clips that may be public or the user's own, and how they are captioned."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from more_itertools import map_reduce

from tellback.captions.captioning import CaptionOptions
from tellback.captions.media_items import MediaItem, collect_contents, group_rows, note_shared_media
from tellback.captions.public_sets import PublicSet
from tellback.captions.question_sets import questions_file
from tellback.models.video import described
from tellback.results import kinds
from tellback.results.notes import Note
from tellback.results.scored import Scored
from tellback.tasks.documents import Doc, Documents
from tellback.tasks.options import FrameOptions, PathOption, user_path
from tellback.utils.errors import InputError, first_few
from tellback.utils.files.given import media_folder
from tellback.utils.media.frames import VIDEO_SUFFIXES
from tellback.utils.media.images import image_path, is_embedded, resolve_path
from tellback.utils.records import Row
from tellback.utils.records.keyed_texts import MEDIA_COLUMNS
from tellback.utils.words import NULL_WORDS

MUST_MATCH = dict.fromkeys(("prompt_text", "frames", "fps", "frame_pixels", "video_input"))


class ClipOptions(CaptionOptions, FrameOptions):
    """A benchmark's subclass lists its public sets, and says which files of a folder it reads."""

    videos: PathOption = None
    public_sets: ClassVar[Sequence[PublicSet]] = ()
    needs: ClassVar[str]  # what to say if there is no data, with the public sets' `names`

    @classmethod
    def files_in(cls, folder: Path) -> list[Path]:
        return [file] if (file := questions_file(folder)) else []

    @classmethod
    def local_files(cls, path: Path) -> list[Path]:
        return cls.files_in(path) if path.is_dir() else [path]

    @classmethod
    def to_fetch(cls, data: str, folder: Path = Path()) -> PublicSet | None:
        """Any spelling names a public set, such as NExT-QA. The user's own files go before it."""
        name = data.lower().replace("-", "")
        public = next((public for public in cls.public_sets if public.name == name), None)
        return None if public and any(map(Path.exists, cls.local_files(folder / data))) else public

    @classmethod
    def with_paths_from(cls, folder: Path, values: Mapping[str, Any]) -> dict[str, Any]:
        """A public set stays its name, even beside a run folder that has that name."""
        whole = super().with_paths_from(folder, values)
        public = cls.to_fetch(str(values.get("data")), folder)
        return whole | {"data": public.name} if public else whole

    @property
    def source(self) -> PublicSet | Path:
        names = ", ".join(public.name for public in self.public_sets)
        if self.data is None:
            raise InputError(self.needs.format(names=names))
        if public := self.to_fetch(self.data):
            return public
        if not (path := user_path(self.data)).exists() and self.data == path.stem:
            raise InputError(f"{path}: no such file or folder. The public sets are {names}.")
        return path

    def files(self) -> list[Path]:
        if isinstance(source := self.source, PublicSet):
            return source.question_files()
        if not (files := self.local_files(source)):
            raise InputError(f"{source}: holds no file such as questions.jsonl. Name the file.")
        return files

    def folder_of(self, option: str) -> Path:
        """Where the clips or the images are, which is what the option of that name says."""
        if given := getattr(self, option):
            if not (folder := user_path(given)).is_dir():
                raise InputError(
                    f"The option {option} is {folder}, which is not a folder. Correct it."
                )
            return folder
        if isinstance(source := self.source, PublicSet):
            return source.media_folder()
        return source if source.is_dir() else media_folder(source)

    def find_file(self, option: str, name: str) -> Path | None:
        """Returns where one of the user's own images or clips would be, without any download."""
        folder = self.once(f"folder of {option}", lambda: self._find_local_folder(option))
        return resolve_path(name, folder) if folder else None

    def _find_local_folder(self, option: str) -> Path | None:
        if isinstance(self.source, PublicSet):
            return None
        given = getattr(self, option)
        return user_path(given) if given else self.folder_of(option)

    def clip_inputs(self, items: Sequence[MediaItem]) -> dict[str, Doc]:
        shown = {"sampling": vars(self.sampling), "video_input": self.video_input}
        paths = _clip_paths(items, self.folder_of("videos"))
        return {name: {"video": path, **shown} for name, path in paths.items()}

    def notes_on_clips(self) -> list[Note]:
        if self.video_input == "auto":
            return []
        return [kinds.VIDEO_INPUT(how=described(self.video_input, self.sampling))]


def _clip_paths(items: Sequence[MediaItem], folder: Path) -> dict[str, str]:
    """A bare name is looked for below the folder, with any video suffix."""
    by_stem: dict[str, list[Path]] | None = None
    paths = {}
    for item in items:
        if len(item.media) != 1:
            raise item.first_row.error("'video' must name one clip. Fill it in.")
        path = resolve_path(item.media[0], folder)
        if not path.is_file() and not path.suffix:
            if by_stem is None:
                clips = (p for p in sorted(folder.rglob("*")) if p.suffix.lower() in VIDEO_SUFFIXES)
                by_stem = map_reduce(clips, lambda clip: clip.stem)
            if len(found := by_stem.get(path.name, [path])) > 1:
                raise item.first_row.error(
                    f"several clips have this name: {first_few(found)}. Keep one."
                )
            path = found[0].absolute()
        paths[item.id] = str(path)
    if by_stem is not None and not any(map(os.path.isfile, paths.values())):
        raise InputError(
            f"{folder}: holds none of the {len(paths)} clips, such as {first_few(paths, 2)}. "
            "Unpack them, and give their folder as --option videos=FOLDER."
        )
    return paths


class MediaOptions(ClipOptions):
    images: PathOption = None


@dataclass
class MediaSet:
    """What a set of images and a set of clips have in common."""

    public: PublicSet | None = None  # whose data it is, even in a local copy
    items: dict[str, MediaItem] = field(default_factory=dict)
    references: dict[str, str] = field(default_factory=dict)
    domains: dict[str, str] = field(default_factory=dict)  # whose shares a sample keeps
    is_of_clips: bool = False
    images_below: Path | None = None  # where a copy of a public set keeps them

    def read(
        self, rows: Iterable[Row], listed: str, options: MediaOptions
    ) -> Iterator[tuple[MediaItem, str, Row]]:
        """Notes each row's item and reference, and yields the row with its item and its own id."""
        firsts: dict[bool, str] = {}

        def locate(entry: object, row: Row) -> str:
            firsts.setdefault(row.has("video"), row.where)
            if row.has("video"):
                return row.label("video")
            return image_path(entry, Path(), row) if is_embedded(entry) else str(entry).strip()

        def find_file(name: str) -> Path | None:
            if self.public:  # its items must be the same whether or not its media are here
                return None
            return options.find_file("videos" if True in firsts else "images", name)

        for item, row_id, row in group_rows(rows, MEDIA_COLUMNS, locate, find_file, listed):
            if len(firsts) > 1:
                raise InputError(
                    f"{firsts[True]} has a clip, and {firsts[False]} has an image. Give images and "
                    "clips as two sets."
                )
            row.columns.check_spelling("category")
            row.columns.check_spelling("domain")
            self.is_of_clips = True in firsts
            self.items[item.id], text = item, row.text("reference", "").strip()
            is_given = text and text.lower() not in NULL_WORDS
            if is_given and self.references.setdefault(item.id, text) != text:
                raise row.error(f"{item.id} has another reference on an earlier row. Keep one.")
            if row.has("domain"):
                self.domains.setdefault(item.id, row.label("domain"))
            yield item, row_id, row

    def document(self, name: str, question_id: str | None = None) -> Doc:
        """What a document about one image or clip, or about one of its questions, starts from."""
        item = self.items[name]
        groups = {"domain": item.first_row.label("domain")} if item.first_row.has("domain") else {}
        doc = {"id": question_id or name, "groups": groups, "target": ""}
        return doc | item.build_identity(question_id)

    def documents(self, docs: Iterable[Doc], notes: Iterable[Note] = ()) -> Documents:
        labels = sorted({item.labels for item in self.items.values()} - {""})[:3]
        made = Documents(docs, [*(kinds.LABELS(labels=label) for label in labels), *notes])
        made.stamp = {"unit": "clips" if self.is_of_clips else "images"}
        made.domains = {
            item.cluster: self.domains.get(name, "") for name, item in self.items.items()
        }
        made.contents = collect_contents(self.items.values())
        if self.public:
            made.stamp |= {"set": self.public.name, "set_title": self.public.title}
            made.notes.append(kinds.OUR_PROTOCOL(set=self.public.title))
        else:
            made.notes += note_shared_media(self.items.values())
        return made

    def shown(self, options: MediaOptions) -> dict[str, Doc]:
        """The inputs that show each image or clip to a model."""
        items = list(self.items.values())
        for item in (item for item in items if not item.media):
            raise item.first_row.error(
                "this row has no 'image' or 'video' to show. Name the file, or give --captions."
            )
        if self.is_of_clips:
            return options.clip_inputs(items)
        folder = (not options.images and self.images_below) or options.folder_of("images")
        return {
            item.id: {"images": [image_path(name, folder, item.first_row) for name in item.media]}
            for item in items
        }

    def caption_documents(self, options: MediaOptions, inputs: bool) -> Documents:
        """A public set's rows say what to `describe`."""
        usual = f"Describe {'the video' if self.is_of_clips else 'this image'} in detail."
        docs = list(map(self.document, self.items))
        for doc, shown in zip(docs, self.shown(options).values(), strict=True) if inputs else []:
            request = (
                self.items[doc["id"]].first_row.text("describe", usual) if self.public else usual
            )
            doc["inputs"] = shown | {"instruction": options.prompt_text, "request": request}
        return self.documents(docs, options.notes_on_clips() if self.is_of_clips else [])


def named_groups(scored: Scored) -> list[str]:
    """Its groups, without `category` if the set has none."""
    return [group for group in scored.groups if list(scored.by_group(group)) != ["none"]]


def set_name(docs: Sequence[Doc]) -> str | None:
    name: str | None = docs[0].get("tellback", {}).get("set")
    return name


def is_own_set(docs: Sequence[Doc]) -> bool:
    return set_name(docs) is None


def qualifier(docs: Sequence[Doc]) -> str | None:
    title = docs[0].get("tellback", {}).get("set_title")
    return f"on {title}'s data" if title else None


def remarks(scored: Scored) -> list[Note]:
    title = scored.docs[0]["tellback"].get("set_title")
    return [kinds.OUR_PROTOCOL(set=title)] if title else []
