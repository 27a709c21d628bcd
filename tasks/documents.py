"""Documents: the plain JSON records that a task asks about and the harness logs.

Every document has `id`, `cluster` (the image, chart or clip that it shares with others), `groups`
(labels to break results down by) and `target`. What only a model needs, such as image paths or a
caption, is under `inputs`, which is absent when saved replies are scored.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple
from unicodedata import normalize

import xxhash
from more_itertools import map_reduce

from tellback.models.reply import Reply
from tellback.results import kinds
from tellback.results.notes import Note
from tellback.utils.errors import InputError, excerpt
from tellback.utils.files import digest, to_utf8_json
from tellback.utils.identity import Content
from tellback.utils.media.clips import Sampling
from tellback.utils.media.frames import sample_frames
from tellback.utils.media.images import LazyImage, open_lazily
from tellback.utils.stats.sampling import shuffle_stratified

Doc = dict[str, Any]


class Documents(list[Doc]):
    """A task's documents, with anything that the user should be told about them."""

    def __init__(self, docs: Iterable[Doc], notes: Iterable[Note | str] = ()) -> None:
        super().__init__(docs)
        self.notes = list(notes)
        self.stamp: dict[str, object] = {}  # what each records of the set, under `tellback`
        # The domain of each image, clip or chart. By default, its first document's first group.
        self.domains: Mapping[str, str] = {}
        # What the id of each image or clip stands for, against which a join by id is checked.
        self.contents: Mapping[str, Content] = {}
        self.seed = 0

    @cached_property
    def order(self) -> list[str]:
        """The set's images, clips or charts, in an order whose every prefix is a fair sample."""
        firsts = {
            get_unit_id(doc): next(iter(doc["groups"].values()), "") for doc in reversed(self)
        }
        return shuffle_stratified({**firsts, **self.domains}, self.seed)

    @cached_property
    def digest(self) -> str:
        """A digest of the questions in any order, which is quick to compute for a large set."""
        questions = sorted(map(get_question_fields, self), key=lambda doc: doc["id"])
        return xxhash.xxh3_128_hexdigest(to_utf8_json(questions))

    def sample(self, count: int | None = None) -> list[Doc]:
        """Returns the documents about the first `count` images, clips or charts of `order`, sorted
        in that order. Without a count, it returns all of them."""
        places = {name: place for place, name in enumerate(self.order)}
        placed = map_reduce(self, lambda doc: places.get(get_unit_id(doc), 0))
        return [doc for at in sorted(placed) if not count or at < count for doc in placed[at]]

    def with_docs(self, docs: Iterable[Doc]) -> "Documents":
        """Other documents of the same set, which are sampled in the same order."""
        other = Documents(docs, self.notes)
        other.stamp, other.order, other.contents = self.stamp, self.order, self.contents
        return other

    def list_contents(self) -> dict[str, Content]:
        """Returns what each document's id stands for: its media and its question."""
        contents = {}
        for doc in self:
            of_item = self.contents.get(doc["id"]) or self.contents.get(
                get_caption_id(doc), Content()
            )
            contents[doc["id"]] = Content(of_item.media, str(doc.get("question") or of_item.text))
        return contents

    @property
    def features(self) -> dict[str, None]:
        """The column names: all that the harness needs of a `datasets.Dataset`."""
        return dict.fromkeys(self[0])


class Sample(NamedTuple):
    """One document with its replies."""

    doc: Doc
    replies: list[Reply]
    media: Sequence[str] = ()  # the digests of its images
    texts: Sequence[str] = ()  # the replies as the file spells them

    @property
    def reply(self) -> str:
        """The replies without their reasoning, joined by blank lines."""
        return "\n\n".join(reply.strip() for reply in self.replies).strip()


def get_caption_id(doc: Doc) -> str:
    """The id of the caption that a document reads. That is the id of its image or clip, unless a
    given file has several captions for it."""
    name: str = doc.get("inputs", {}).get("caption_id") or get_item_id(doc)
    return name


def get_item_id(doc: Doc) -> str:
    """The id of a document's image or clip. That is its cluster, unless several are related."""
    name: str = doc.get("caption_id") or doc["cluster"]
    return name


def get_unit_id(doc: Doc) -> str:
    """The id of the image, clip or chart that a document is about, which `--limit` counts."""
    is_a_caption = doc["tellback"].get("captions")
    name: str = doc.get("media_id") or (doc["id"] if is_a_caption else get_item_id(doc))
    return name


def collect_input_captions(docs: Iterable[Doc]) -> dict[str, str]:
    """Returns the captions in a later stage's documents, by the id of their image or clip."""
    captioned = (doc for doc in docs if "caption" in doc.get("inputs", ()))
    return {get_caption_id(doc): doc["inputs"]["caption"] for doc in captioned}


def get_question_fields(doc: Doc) -> Doc:
    """What must be equal for two documents to be the same question."""
    return {key: value for key, value in doc.items() if key not in ("inputs", "tellback")}


def digest_questions(docs: Iterable[Doc]) -> str:
    """Returns a digest of the questions that does not depend on their order."""
    return digest(sorted(map(get_question_fields, docs), key=lambda doc: doc["id"]))


def warn_of_similar_labels(docs: Sequence[Doc]) -> list[Note]:
    """Returns a note for each group with labels that differ only in case, spaces or Unicode form.
    The labels are not merged, since the benchmarks' own scorers keep them apart too."""
    spellings = defaultdict(list)
    for group, label in sorted({pair for doc in docs for pair in doc["groups"].items()}):
        spellings[group, *normalize("NFKC", label).casefold().split()].append(excerpt(label))
    examples = defaultdict(list)
    for (group, *_), labels in spellings.items():
        if len(labels) > 1:
            examples[group].append(" and ".join(labels))
    return [kinds.ALIKE_LABELS(group=group, examples=examples[group][:3]) for group in examples]


def images(doc: Doc) -> list[LazyImage]:
    """The `doc_to_image` hook of tasks whose documents name image files."""
    if "images" not in doc.get("inputs", {}):
        raise InputError(f"The document {doc['id']} has no `inputs.images`. List its image files.")
    return [open_lazily(path) for path in doc["inputs"]["images"]]


def frames(doc: Doc) -> list[LazyImage]:
    """The `doc_to_image` hook of tasks whose documents name a clip."""
    return sample_frames(doc["inputs"]["video"], Sampling(**doc["inputs"]["sampling"]))


def media(doc: Doc) -> list[LazyImage]:
    """The `doc_to_image` hook of tasks that take sets of images and sets of clips."""
    return frames(doc) if "video" in doc.get("inputs", {}) else images(doc)
