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
    """A task's documents, with any notes on the data."""

    def __init__(self, docs: Iterable[Doc], notes: Iterable[Note | str] = ()) -> None:
        """Makes a list of the documents, with any notes on the data, and no facts on the set."""
        super().__init__(docs)
        self.notes = list(notes)
        self.stamp: dict[str, object] = {}  # facts about the set, copied to each `tellback`
        # The domain of each image, clip or chart. By default, its first document's first group.
        self.domains: Mapping[str, str] = {}
        # The content behind each image's or clip's id, for validating a join by id.
        self.contents: Mapping[str, Content] = {}
        self.seed = 0

    @cached_property
    def order(self) -> list[str]:
        """The ids of the images, clips or charts, shuffled so that any prefix is stratified."""
        labels = {get_unit_id(d): next(iter(d["groups"].values()), "") for d in reversed(self)}
        return shuffle_stratified({**labels, **self.domains}, self.seed)

    @cached_property
    def digest(self) -> str:
        """A digest of the questions in any order, which is quick to compute for a large set."""
        questions = sorted(map(get_question_fields, self), key=lambda doc: doc["id"])
        return xxhash.xxh3_128_hexdigest(to_utf8_json(questions))

    def sample(self, count: int | None = None) -> list[Doc]:
        """Returns the documents about the first `count` ids of `order`, sorted in that order."""
        ranks = {name: rank for rank, name in enumerate(self.order)}
        by_rank = map_reduce(self, lambda doc: ranks.get(get_unit_id(doc), 0))
        return [d for rank in sorted(by_rank) if not count or rank < count for d in by_rank[rank]]

    def with_docs(self, docs: Iterable[Doc]) -> "Documents":
        """Returns other documents with this set's notes, stamp and sampling order."""
        other = Documents(docs, self.notes)
        other.stamp, other.order, other.contents = self.stamp, self.order, self.contents
        return other

    def list_contents(self) -> dict[str, Content]:
        """Returns each document's media and question, by its id."""
        contents = {}
        for doc in self:
            item = self.contents.get(doc["id"]) or self.contents.get(get_caption_id(doc), Content())
            contents[doc["id"]] = Content(item.media, str(doc.get("question") or item.text))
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
    texts: Sequence[str] = ()  # the replies as stored, with any reasoning

    @property
    def reply(self) -> str:
        """The replies without their reasoning, joined by blank lines."""
        return "\n\n".join(reply.strip() for reply in self.replies).strip()


def get_caption_id(doc: Doc) -> str:
    """Returns the id of a document's caption: its image's or clip's, unless that has several."""
    name: str = doc.get("inputs", {}).get("caption_id") or get_item_id(doc)
    return name


def get_item_id(doc: Doc) -> str:
    """Returns the id of a document's image or clip, which by default is its cluster."""
    name: str = doc.get("caption_id") or doc["cluster"]
    return name


def get_unit_id(doc: Doc) -> str:
    """Returns the id of a document's image, clip or chart, as `--limit` counts them."""
    is_a_caption = doc["tellback"].get("captions")
    name: str = doc.get("media_id") or (doc["id"] if is_a_caption else get_item_id(doc))
    return name


def collect_input_captions(docs: Iterable[Doc]) -> dict[str, str]:
    """Returns the captions in a later stage's documents, by the id of their image or clip."""
    captioned = (doc for doc in docs if "caption" in doc.get("inputs", ()))
    return {get_caption_id(doc): doc["inputs"]["caption"] for doc in captioned}


def get_question_fields(doc: Doc) -> Doc:
    """Returns the fields that identify a question: all but `inputs` and the stamp."""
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
    """Opens the image files that a document lists. This is a `doc_to_image` hook."""
    if "images" not in doc.get("inputs", {}):
        raise InputError(f"The document {doc['id']} has no `inputs.images`. List its image files.")
    return [open_lazily(path) for path in doc["inputs"]["images"]]


def frames(doc: Doc) -> list[LazyImage]:
    """Samples the frames of a document's clip. This is a `doc_to_image` hook."""
    return sample_frames(doc["inputs"]["video"], Sampling(**doc["inputs"]["sampling"]))


def media(doc: Doc) -> list[LazyImage]:
    """Returns a document's frames or else its images. This is a `doc_to_image` hook."""
    return frames(doc) if "video" in doc.get("inputs", {}) else images(doc)
