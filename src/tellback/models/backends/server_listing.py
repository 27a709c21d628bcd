"""A server's list of models: what it says of the weights, and which names mean the same model."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Self

from pydantic import BaseModel, JsonValue, ValidationError

from tellback.utils.secrets import redact

_LATEST = re.compile(r"[-:@]latest$")
# Providers list an alias such as gpt-4o beside its snapshots. A training step is no such suffix.
_SNAPSHOT = re.compile(r"[-@](?:20\d\d-?[01]\d-?[0-3]\d|0[1-9][0-3]\d|1106|00\d)")
_ROUTE = re.compile(r":(?:free|nitro|floor|online|\d)$")  # a way to reach the same weights


class ListedModel(BaseModel):
    id: str
    owned_by: JsonValue = None
    aliases: list[str] | None = None
    root: JsonValue = None
    parent: JsonValue = None
    digest: JsonValue = None
    meta: JsonValue = None


class _Response(BaseModel):
    data: list[ListedModel]


@dataclass(frozen=True)
class Listing:
    models: tuple[ListedModel, ...] = ()

    @classmethod
    def parse(cls, body: str) -> Self:
        """Parses the response of a `/models` endpoint. An invalid one gives an empty listing."""
        try:
            return cls(tuple(_Response.model_validate_json(body).data))
        except ValidationError:
            return cls()

    def is_owned_by(self, *owners: str) -> bool:
        """Returns whether any listed model's `owned_by` is one of `owners`, such as "vllm"."""
        return any(model.owned_by in owners for model in self.models)

    def describe_weights(self, name: str) -> str:
        """Returns what the listing says about a model's weights, or "" if it is not listed. Omits
        what a restart can change: vLLM's `created` and llama.cpp's `n_ctx`."""
        named = [model for model in self.models if model.id == name]
        candidates = named or self.models  # a server with one model may take any name for it
        if len(candidates) != 1:
            return ""
        model, meta = candidates[0], candidates[0].meta
        if isinstance(meta, dict):
            meta = {key: value for key, value in meta.items() if key != "n_ctx"}
        facts = [None if named else model.id, model.root, model.parent, model.digest, meta]
        return redact(", ".join(str(fact) for fact in facts if fact))

    def are_different_models(self, requested: str, answered: str) -> bool:
        """Returns whether both names are listed, and neither is an alias of the other."""
        first, second = self._find_model(requested), self._find_model(answered)
        if first is None or second is None or first is second:
            return False
        has_same_files = bool(first.root) and (first.root, first.parent) == (
            second.root,
            second.parent,
        )
        is_listed_alias = first.id in (second.aliases or []) or second.id in (first.aliases or [])
        return not (has_same_files or is_listed_alias or _is_version_of(requested, answered))

    def must_be_another_model(self, requested: str, answered: str, others: Collection[str]) -> bool:
        """Returns whether an unlisted name was answered by a model that cannot be its alias: one of
        the sweep's `others`, or the server's only model, which would answer for them all."""
        if not others or self._find_model(requested) or not self._find_model(answered):
            return False
        return answered in others or len(self.models) == 1

    def _find_model(self, name: str) -> ListedModel | None:
        """Returns the listed model with this id or alias, or None."""
        by_id = (model for model in self.models if model.id in (name, f"{name}:latest"))
        by_alias = (model for model in self.models if name in (model.aliases or []))
        return next(by_id, None) or next(by_alias, None)


def _is_version_of(requested: str, answered: str) -> bool:
    """Returns whether `answered` is the requested model, or a dated snapshot of it."""
    stem = _LATEST.sub("", _ROUTE.sub("", requested))
    if not answered.startswith(stem):
        return False
    suffix = answered.removeprefix(stem)
    if _LATEST.search(requested) and re.fullmatch(r"[-@][\d-]+", suffix):
        return True
    return not suffix or _SNAPSHOT.fullmatch(suffix) is not None
