"""A saved calibrator, and the check that it is applied to the judge that it was fitted for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from tellback.judging.ridge import INPUTS, Linear, list_feature_names
from tellback.models.record import UNKNOWN_REVISION
from tellback.results import kinds
from tellback.results.notes import Note, warning
from tellback.results.record import TaskRecord
from tellback.utils.errors import InputError
from tellback.utils.files import digest, to_json
from tellback.utils.files.text import read_json

_RUBRIC = "rubric or culture"


@dataclass(frozen=True, kw_only=True)
class Judge:
    """Whose scores these are, and how that judge was set up."""

    source: str  # where the scores came from, for messages
    name: str | None = None
    setup: Mapping[str, str] = field(default_factory=dict)  # digests of rubric, weights, decoding
    notes: Sequence[Note] = ()

    @classmethod
    def from_record(cls, source: str, record: TaskRecord, rubric: object) -> Self:
        """Builds a judge from a run's record: its name, digests of its setup, and warnings."""
        notes = [
            n for n in record.typed_caveats if n.level == "warning" or n.kind == kinds.LIMIT.name
        ]
        if (model := record.model) is None:  # `tellback score` made this run of a plain file
            return cls(source=source, notes=notes)
        is_known = not any(
            revision.startswith(UNKNOWN_REVISION) for revision in model.revisions.values()
        )
        decoding = record.asked_generation_kwargs
        setup = {
            _RUBRIC: rubric,
            "weights or model arguments": is_known and model.identity,
            "generation settings": decoding and decoding.as_kwargs(),
        }
        digests = {name: digest(value) for name, value in setup.items() if value}
        return cls(source=source, name=f"{model.name} ({record.task})", setup=digests, notes=notes)


class Calibrator(BaseModel):
    """Saved as plain JSON. Each subclass is a stored format, which every later release opens."""

    model_config = ConfigDict(extra="ignore")
    min_clusters: ClassVar[int]  # with parsed scores, that a fit needs
    advice_if_unparsed: ClassVar[str] = "Score more of the items."
    standardises: ClassVar[bool] = False
    stores_cross_validation: ClassVar[bool] = False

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
    def _check_systems(self) -> Self:
        """Raises unless each regression is there, with the expected features and dimensions."""
        names = self.dimension_names
        for name, inputs in INPUTS.items():
            expected = list_feature_names(names, len(self.judges), self.levels, *inputs), set(names)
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

    def to_json(self) -> str:
        return to_json(self.model_dump(), indent=1) + "\n"

    def _get_setup(self, index: int) -> Mapping[str, str]:
        """Returns the digests of a judge's rubric, weights and decoding, or {} if unsaved."""
        return self.setups[index] if index < len(self.setups) else {}

    def matches_rubric(self, rubric: object) -> bool:
        """Returns whether the first judge was fitted under this rubric, or an unknown one."""
        return self._get_setup(0).get(_RUBRIC) in (None, digest(rubric))

    def check_judges(self, judges: Sequence[Judge]) -> list[Note]:
        """Raises unless these are the fit's judges under its rubric. Returns the judges' notes,
        with a warning for each judge whose weights or decoding differ."""
        if len(judges) != len(self.judges):
            raise InputError(
                f"The fit has {len(self.judges)} judge(s) and --apply has {len(judges)}. "
                "Give one file for each, in the same order."
            )
        notes = []
        for index, judge in enumerate(judges):
            name, setup = self.judges[index], self._get_setup(index)
            if name and judge.name and name != judge.name:
                raise InputError(
                    f"{judge.source}: was judged by {judge.name}, but the fit is for {name}. Give "
                    "the same judges in the same order."
                )
            differing = [k for k, value in judge.setup.items() if setup.get(k, value) != value]
            problem = (
                f"{judge.source}: its judge differs from that of train in its "
                f"{' and its '.join(differing)}"
            )
            if _RUBRIC in differing:
                raise InputError(
                    f"{problem}, so the fit does not hold for it. Judge both splits with the same "
                    "settings."
                )
            if differing:
                notes.append(warning(f"{problem}, so the fit may not hold for it."))
            notes += judge.notes
        return notes
