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
from tellback.captions.question_sets import find_questions_file
from tellback.models.video import describe_video_input
from tellback.results import kinds
from tellback.results.notes import Note
from tellback.results.scored import Scored
from tellback.tasks.documents import Doc, Documents
from tellback.tasks.options import FrameOptions, PathOption, user_path
from tellback.utils.errors import InputError, join_few
from tellback.utils.files.given import find_media_folder
from tellback.utils.media.frames import VIDEO_SUFFIXES
from tellback.utils.media.images import is_embedded_image, resolve_image_path, resolve_path
from tellback.utils.records import Row
from tellback.utils.records.keyed_texts import MEDIA_COLUMNS
from tellback.utils.words import NULL_WORDS

MUST_MATCH = dict.fromkeys(("prompt_text", "frames", "fps", "frame_pixels", "video_input"))


class ClipOptions(CaptionOptions, FrameOptions):
    """Options of a set of clips. A subclass lists its public sets and its usual file names."""

    videos: PathOption = None
    public_sets: ClassVar[Sequence[PublicSet]] = ()
    no_data_message: ClassVar[str]  # formatted with the public sets' `names`

    @classmethod
    def find_data_files(cls, folder: Path) -> list[Path]:
        """Returns a list with the folder's questions file, or an empty list."""
        return [file] if (file := find_questions_file(folder)) else []

    @classmethod
    def list_local_files(cls, path: Path) -> list[Path]:
        """Returns the data files in a folder, or else the path itself."""
        return cls.find_data_files(path) if path.is_dir() else [path]

    @classmethod
    def match_public_set(cls, data: str, folder: Path = Path()) -> PublicSet | None:
        """Returns the public set that `data` names in any spelling, unless local files match it."""
        name = data.lower().replace("-", "")
        public = next((public for public in cls.public_sets if public.name == name), None)
        if public and any(map(Path.exists, cls.list_local_files(folder / data))):
            return None
        return public

    @classmethod
    def resolve_paths(cls, folder: Path, values: Mapping[str, Any]) -> dict[str, Any]:
        """Makes paths absolute, but keeps a public set's name, even beside a folder of that
        name."""
        resolved = super().resolve_paths(folder, values)
        public = cls.match_public_set(str(values.get("data")), folder)
        return resolved | {"data": public.name} if public else resolved

    @property
    def source(self) -> PublicSet | Path:
        """The public set or the path that the option `data` names."""
        names = ", ".join(public.name for public in self.public_sets)
        if self.data is None:
            raise InputError(self.no_data_message.format(names=names))
        if public := self.match_public_set(self.data):
            return public
        if not (path := user_path(self.data)).exists() and self.data == path.stem:
            raise InputError(f"{path}: no such file or folder. The public sets are {names}.")
        return path

    def fetch_data_files(self) -> list[Path]:
        """Returns the local question files, after downloading them if the set is public."""
        if isinstance(source := self.source, PublicSet):
            return source.fetch_question_files()
        if not (files := self.list_local_files(source)):
            raise InputError(f"{source}: holds no file such as questions.jsonl. Name the file.")
        return files

    def resolve_media_folder(self, option: str) -> Path:
        """Returns the folder for the option `images` or `videos`. Downloads a public set's
        media."""
        if value := getattr(self, option):
            if not (folder := user_path(value)).is_dir():
                raise InputError(
                    f"The option {option} is {folder}, which is not a folder. Correct it."
                )
            return folder
        if isinstance(source := self.source, PublicSet):
            return source.fetch_media_folder()
        return source if source.is_dir() else find_media_folder(source)

    def find_file(self, option: str, name: str) -> Path | None:
        """Returns where one of the user's own images or clips would be, without any download."""
        folder = self.load_once(f"folder of {option}", lambda: self._find_local_folder(option))
        return resolve_path(name, folder) if folder else None

    def _find_local_folder(self, option: str) -> Path | None:
        """Returns the folder of the user's own images or videos, or None for a public set."""
        if isinstance(self.source, PublicSet):
            return None
        value = getattr(self, option)
        return user_path(value) if value else self.resolve_media_folder(option)

    def build_clip_inputs(self, items: Sequence[MediaItem]) -> dict[str, Doc]:
        """Returns each item's video path and frame-sampling settings, by the item's id."""
        settings = {"sampling": vars(self.sampling), "video_input": self.video_input}
        paths = _resolve_clip_paths(items, self.resolve_media_folder("videos"))
        return {name: {"video": path, **settings} for name, path in paths.items()}

    def build_video_input_notes(self) -> list[Note]:
        """Returns a note on how clips reach the model, unless `video_input` is "auto"."""
        if self.video_input == "auto":
            return []
        return [kinds.VIDEO_INPUT(how=describe_video_input(self.video_input, self.sampling))]


def _resolve_clip_paths(items: Sequence[MediaItem], folder: Path) -> dict[str, str]:
    """Returns each item's clip. A bare name is searched below the folder, with any video suffix."""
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
            if len(matches := by_stem.get(path.name, [path])) > 1:
                raise item.first_row.error(
                    f"several clips have this name: {join_few(matches)}. Keep one."
                )
            path = matches[0].absolute()
        paths[item.id] = str(path)
    if by_stem is not None and not any(map(os.path.isfile, paths.values())):
        raise InputError(
            f"{folder}: holds none of the {len(paths)} clips, such as {join_few(paths, 2)}. "
            "Unpack them, and give their folder as --option videos=FOLDER."
        )
    return paths


class MediaOptions(ClipOptions):
    images: PathOption = None


@dataclass
class MediaSet:
    """The items of a set of images or of clips, with their reference captions and domains."""

    public: PublicSet | None = None  # whose data it is, even in a local copy
    items: dict[str, MediaItem] = field(default_factory=dict)
    references: dict[str, str] = field(default_factory=dict)
    domains: dict[str, str] = field(default_factory=dict)  # whose shares a sample keeps
    is_of_clips: bool = False
    image_folder: Path | None = None  # in a local copy of a public set

    def add_rows(
        self, rows: Iterable[Row], list_column: str, options: MediaOptions
    ) -> Iterator[tuple[MediaItem, str, Row]]:
        """Records each row's item, reference and domain, and yields its item, its id and itself."""
        first_rows: dict[str, str] = {}  # the location of the first row of "images" and of "videos"

        def name_media(entry: object, row: Row) -> str:
            """Returns a row's clip name or image path, and records which kind the row has."""
            first_rows.setdefault("videos" if row.has("video") else "images", row.where)
            if row.has("video"):
                return row.label("video")
            return (
                resolve_image_path(entry, Path(), row)
                if is_embedded_image(entry)
                else str(entry).strip()
            )

        def find_file(name: str) -> Path | None:
            """Returns the local path of an image or clip, or None for a public set."""
            if self.public:  # its items must be the same whether or not its media are here
                return None
            return options.find_file("videos" if "videos" in first_rows else "images", name)

        grouped = group_rows(rows, MEDIA_COLUMNS, name_media, find_file, list_column)
        for item, row_id, row in grouped:
            if len(first_rows) > 1:
                raise InputError(
                    f"{first_rows['videos']} has a clip, and {first_rows['images']} has an image. "
                    "Give images and clips as two sets."
                )
            row.columns.check_spelling("category")
            row.columns.check_spelling("domain")
            self.is_of_clips = "videos" in first_rows
            self.items[item.id], text = item, row.text("reference", "").strip()
            has_reference = text and text.lower() not in NULL_WORDS
            if has_reference and self.references.setdefault(item.id, text) != text:
                raise row.error(f"{item.id} has another reference on an earlier row. Keep one.")
            if row.has("domain"):
                self.domains.setdefault(item.id, row.label("domain"))
            yield item, row_id, row

    def start_document(self, item_id: str, question_id: str | None = None) -> Doc:
        """Returns the common fields of a document about an item, or about one of its questions."""
        item = self.items[item_id]
        groups = {"domain": item.first_row.label("domain")} if item.first_row.has("domain") else {}
        doc = {"id": question_id or item_id, "groups": groups, "target": ""}
        return doc | item.build_identity(question_id)

    def wrap_documents(self, docs: Iterable[Doc], notes: Iterable[Note] = ()) -> Documents:
        """Returns the documents with the set's notes, stamp, domains and contents attached."""
        labels = sorted({item.labels for item in self.items.values()} - {""})[:3]
        result = Documents(docs, [*(kinds.LABELS(labels=label) for label in labels), *notes])
        result.stamp = {"unit": "clips" if self.is_of_clips else "images"}
        result.domains = {
            item.cluster: self.domains.get(name, "") for name, item in self.items.items()
        }
        result.contents = collect_contents(self.items.values())
        if self.public:
            result.stamp |= {"set": self.public.name, "set_title": self.public.title}
            result.notes.append(kinds.OUR_PROTOCOL(set=self.public.title))
        else:
            result.notes += note_shared_media(self.items.values())
        return result

    def build_media_inputs(self, options: MediaOptions) -> dict[str, Doc]:
        """Returns the model inputs that show each image or clip, by the item's id."""
        items = list(self.items.values())
        if without_media := [item for item in items if not item.media]:
            raise without_media[0].first_row.error(
                "this row has no 'image' or 'video' to show. Name the file, or give --captions."
            )
        if self.is_of_clips:
            return options.build_clip_inputs(items)
        folder = self.image_folder
        if options.images or folder is None:
            folder = options.resolve_media_folder("images")
        return {
            item.id: {
                "images": [resolve_image_path(name, folder, item.first_row) for name in item.media]
            }
            for item in items
        }

    def build_caption_documents(self, options: MediaOptions, inputs: bool) -> Documents:
        """Builds a document for each item. A public set's column `describe` holds its prompt."""
        default = "Describe the video" if self.is_of_clips else "Describe this image"
        docs = {name: self.start_document(name) for name in self.items}
        if inputs:
            for name, media in self.build_media_inputs(options).items():
                request = f"{default} in detail."
                if self.public:
                    request = self.items[name].first_row.text("describe", request)
                prompt = {"instruction": options.prompt_text, "request": request}
                docs[name]["inputs"] = media | prompt
        notes = options.build_video_input_notes() if self.is_of_clips else []
        return self.wrap_documents(docs.values(), notes)


def list_labelled_groups(scored: Scored) -> list[str]:
    """Returns the groups, except any whose only label is "none"."""
    return [group for group in scored.groups if list(scored.by_group(group)) != ["none"]]


def get_public_set_name(docs: Sequence[Doc]) -> str | None:
    name: str | None = docs[0].get("tellback", {}).get("set")
    return name


def is_own_set(docs: Sequence[Doc]) -> bool:
    """Returns whether the documents are from the user's own data, and not from a public set."""
    return get_public_set_name(docs) is None


def describe_public_data(docs: Sequence[Doc]) -> str | None:
    """Returns the words that follow a title if the data is a public set's."""
    title = docs[0].get("tellback", {}).get("set_title")
    return f"on {title}'s data" if title else None


def build_protocol_notes(scored: Scored) -> list[Note]:
    """Returns a note for a public set, that the protocol is tellback's and not its authors'."""
    title = scored.docs[0]["tellback"].get("set_title")
    return [kinds.OUR_PROTOCOL(set=title)] if title else []
