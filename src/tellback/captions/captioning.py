"""What the captioning tasks share: their options, their filter, and taxonomy files."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from tellback.tasks.definition import reading
from tellback.tasks.documents import Doc
from tellback.tasks.options import (
    IS_PROMPT_OPTION,
    Options,
    PathOption,
    QuestionsPerItem,
    WordLimits,
)
from tellback.utils.errors import InputError
from tellback.utils.files.text import parse_single_json_value, read_text


class CaptionOptions(Options):
    """Both stages take all of these, so that they can share one reading of the data."""

    captions: PathOption = None
    prompt_text: Annotated[str | None, IS_PROMPT_OPTION] = None
    questions_per_item: QuestionsPerItem = None
    word_limits: WordLimits = None
    blind: bool = False
    direct: bool = False
    # Each of these names a column of the data, in place of its usual name.
    id_column: str | None = None
    image_column: str | None = None
    video_column: str | None = None
    question_column: str | None = None
    answer_column: str | None = None
    choices_column: str | None = None
    category_column: str | None = None
    # These two name columns of the file `captions`.
    caption_column: str | None = None
    caption_id_column: str | None = None


@reading
def strip_caption(reply: str, _: Doc) -> str:
    return reply.strip()


@dataclass(frozen=True)
class Aspect:
    levels: tuple[str, ...]  # the path to a leaf of a taxonomy
    examples: tuple[str, ...]

    def __str__(self) -> str:
        """Returns the taxonomy path and its examples, as in "Attribute -> Color (e.g., red)"."""
        examples = f" (e.g., {', '.join(self.examples)})" if self.examples else ""
        return " -> ".join(self.levels) + examples


def read_aspects(path: Path) -> list[Aspect]:
    """Reads a JSON taxonomy of things to describe, and returns an aspect for each leaf."""
    taxonomy = parse_single_json_value(read_text(path), path)
    if not isinstance(taxonomy, dict) or not taxonomy:
        raise InputError(
            f'{path}: not a taxonomy. Write it as {{"Attribute": {{"Color": ["red", "blue"]}}}}.'
        )
    return list(_walk_leaves(taxonomy, ()))


def _walk_leaves(node: object, levels: tuple[str, ...]) -> Iterator[Aspect]:
    """Yields each leaf of a nested taxonomy as an aspect, with its path and examples."""
    if isinstance(node, dict) and node:
        for name, child in node.items():
            yield from _walk_leaves(child, (*levels, name))
    else:
        yield Aspect(levels, tuple(map(str, node)) if isinstance(node, list) else ())
