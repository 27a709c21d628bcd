"""A saved fit. It holds only for the judge that it was made for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from tellback.judging.ridge import INPUTS, Linear, feature_names
from tellback.models.record import UNKNOWN
from tellback.results import kinds
from tellback.results.notes import Note, warning
from tellback.results.record import TaskRecord
from tellback.utils.errors import InputError
from tellback.utils.files import digest, to_json
from tellback.utils.files.text import read_json

_RUBRIC = "rubric or culture"


@dataclass(frozen=True, kw_only=True)
class Origin:
    """Whose scores these are, and how that judge was set up."""

    name: str | None = None
    setup: Mapping[str, str] = field(default_factory=dict)  # a digest of each thing that counts
    notes: Sequence[Note] = ()

    @classmethod
    def of(cls, record: TaskRecord, rubric: object) -> Self:
        notes = [
            n for n in record.typed_caveats if n.level == "warning" or n.kind == kinds.LIMIT.name
        ]
        if (model := record.model) is None:  # `tellback score` made this run of a plain file
            return cls(notes=notes)
        is_known = not any(revision.startswith(UNKNOWN) for revision in model.revisions.values())
        decoding = record.asked_generation_kwargs
        setup = {
            _RUBRIC: rubric,
            "weights or model arguments": is_known and model.identity,
            "generation settings": decoding and decoding.as_kwargs(),
        }
        digests = {name: digest(value) for name, value in setup.items() if value}
        return cls(name=f"{model.name} ({record.task})", setup=digests, notes=notes)


class Calibrator(BaseModel):
    """Saved as plain JSON. Each subclass is a stored format, which every later release opens."""

    model_config = ConfigDict(extra="ignore")

    format_version: int
    covariate: str  # empty where there is none
    levels: list[str]
    judges: list[str | None]  # their names, where those are known
    setups: list[dict[str, str]] = []  # digests of each one's rubric, weights and decoding
    systems: dict[str, Linear]
    cross_validation: dict[str, dict[str, float | None]] = {}

    @property
    def dimension_names(self) -> Sequence[str]:
        raise NotImplementedError

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        names = self.dimension_names
        for name, inputs in INPUTS.items():
            expected = feature_names(names, len(self.judges), self.levels, *inputs), set(names)
            system = self.systems.get(name)
            if system is None or (system.features, set(system.weights)) != expected:
                raise ValueError(f"the system '{name}' is missing or has other features")
        return self

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            return cls.model_validate(read_json(path))
        except ValidationError as error:
            first = error.errors()[0]
            raise InputError(
                f"{path}: not a calibrator of this benchmark that this release can read "
                f"({'.'.join(map(str, first['loc']))}: {first['msg']}). Fit it again."
            ) from None

    @property
    def text(self) -> str:
        return to_json(self.model_dump(), indent=1) + "\n"

    def _setup(self, index: int) -> Mapping[str, str]:
        return self.setups[index] if self.setups[index:] else {}

    def is_for_rubric(self, index: int, rubric: object) -> bool:
        return self._setup(index).get(_RUBRIC) in (None, digest(rubric))

    def check_judge(self, index: int, judge: Origin, source: str) -> list[Note]:
        """Refuses another judge, and warns of one that may only be reached in another way."""
        name, fitted = self.judges[index], self._setup(index)
        if name and judge.name and name != judge.name:
            raise InputError(
                f"{source}: was judged by {judge.name}, but the fit is for {name}. Give the same "
                "judges in the same order."
            )
        differing = [
            part for part, value in judge.setup.items() if fitted.get(part, value) != value
        ]
        problem = (
            f"{source}: its judge differs from that of train in its "
            f"{' and its '.join(differing)}, so the fit"
        )
        if _RUBRIC in differing:
            raise InputError(
                f"{problem} does not hold for it. Judge both splits with the same settings."
            )
        return [warning(f"{problem} may not hold for it.")] * bool(differing) + [*judge.notes]
