"""Taxonomy files: nested JSON objects that name the aspects of a scene."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from tellback.utils.errors import InputError
from tellback.utils.files.text import read_json


@dataclass(frozen=True)
class Aspect:
    levels: tuple[str, ...]
    examples: tuple[str, ...]

    def __str__(self) -> str:
        examples = f" (e.g., {', '.join(self.examples)})" if self.examples else ""
        return " -> ".join(self.levels) + examples


def read_aspects(path: Path) -> list[Aspect]:
    taxonomy = read_json(path)
    if not isinstance(taxonomy, dict) or not taxonomy:
        raise InputError(
            f'{path}: not a taxonomy. Write it as {{"Attribute": {{"Color": ["red", "blue"]}}}}.'
        )
    return list(_leaves(taxonomy, ()))


def _leaves(node: object, levels: tuple[str, ...]) -> Iterator[Aspect]:
    if isinstance(node, dict) and node:
        for name, child in node.items():
            yield from _leaves(child, (*levels, name))
    else:
        yield Aspect(levels, tuple(map(str, node)) if isinstance(node, list) else ())
