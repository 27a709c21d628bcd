"""Task options, which travel under the one metadata key `tellback`."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from difflib import get_close_matches
from functools import cache
from pathlib import Path
from typing import Annotated, Any, ClassVar, Protocol, Self, TypeVar

from more_itertools import always_iterable
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PositiveInt,
    PrivateAttr,
    ValidationError,
    create_model,
)

from tellback.models.video import VideoInput
from tellback.utils import limits
from tellback.utils.errors import InputError, excerpt, unknown_name_error
from tellback.utils.files.guesses import (
    EncodingGuess,
    add_encoding_guesses,
    collect_encoding_guesses,
)
from tellback.utils.media.clips import Sampling

METADATA_KEY = "tellback"
_DEFAULT_FRAMES, _DEFAULT_CAP = 8, 32
_FRAME_PIXELS = 1280 * 720  # per frame; beyond the default cap, frames share the same total


_IS_PATH, _IS_SET_NAME = "path", "name"
IS_PROMPT_OPTION = "prompt"  # marks an option that only affects the captioning prompt
# An option that may name a file. A run records its absolute path.
PathOption = Annotated[str | None, _IS_PATH]
QuestionsPerItem = Annotated[int | None, Field(ge=1)]
WordLimits = Annotated[
    list[PositiveInt] | None,
    BeforeValidator(lambda value: _parse_list(value) or None),
    AfterValidator(lambda counts: counts and sorted(set(counts))),
]
_READER_FIELDS = {
    "captions": (PathOption, None),
    "caption_column": (str | None, None),
    "caption_id_column": (str | None, None),
    "questions_per_item": (QuestionsPerItem, None),
    "word_limits": (WordLimits, None),
}
T = TypeVar("T")


def _parse_list(value: object) -> list[object]:
    """Returns a list from a list, a single value or comma-separated text."""
    if isinstance(value, str):
        return [*value.strip("[] ").replace(",", " ").split()]
    return list(always_iterable(value))


class Options(BaseModel):
    """Each benchmark subclasses this with its own options."""

    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)

    data: PathOption = None
    name: Annotated[str | None, _IS_SET_NAME] = None
    allow_missing: bool = False
    allow_unfinished: bool = False
    sample_seed: int = 0
    split_is_a_part: ClassVar[bool] = True  # the option `split` picks a part of the set
    _loaded: dict[str, tuple[Any, list[EncodingGuess]]] = PrivateAttr(default_factory=dict)

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """Validates option values, and raises an `InputError` for an unknown or invalid one."""
        for name in values:
            if name not in cls.model_fields:
                raise unknown_name_error("option", name, cls.model_fields)
        plain = {k: os.fspath(v) if isinstance(v, Path) else v for k, v in values.items()}
        try:
            return cls.model_validate({k: v for k, v in plain.items() if v is not None})
        except ValidationError as error:
            first = error.errors()[0]
            subject = "Options"
            if first["loc"]:
                subject = f"Option '{first['loc'][0]}' is {excerpt(first['input'])}"
            raise InputError(f"{subject}: {first['msg'].removeprefix('Value error, ')}.") from None

    @classmethod
    def resolve_paths(cls, folder: Path, values: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the values with each path made absolute, if it exists relative to `folder`."""
        names = {n for n, field in cls.model_fields.items() if _IS_PATH in field.metadata}
        paths = {n: folder / user_path(str(values[n])) for n in names if values.get(n)}
        return {**values, **{n: str(path.absolute()) for n, path in paths.items() if path.exists()}}

    @classmethod
    def get_set_name(cls, values: Mapping[str, Any], *, is_own: bool) -> str | None:
        """Returns the data set's name: the option `name`, or the name of a user's own file."""
        if values.get("name") and _IS_SET_NAME in cls.model_fields["name"].metadata:
            return str(values["name"])
        if not (is_own and values.get("data")):
            return None
        path = Path(values["data"])
        if path.stem in ("questions", "claims") and path.suffix:  # the usual file of a set's folder
            return path.parent.name or path.stem
        return path.stem if re.fullmatch(r"\.[a-zA-Z]+", path.suffix) else path.name

    def dump_with_paths(self) -> dict[str, Any]:
        """Returns the options as a dictionary, with absolute paths."""
        return self.resolve_paths(Path(), self.model_dump())

    def list_prompt_options(self) -> list[str]:
        """Returns the names of the given options that only affect the captioning prompt."""
        fields = type(self).model_fields
        return sorted(n for n in self.model_fields_set if IS_PROMPT_OPTION in fields[n].metadata)

    def generation_kwargs(self, task_config: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the decoding settings that these options imply for a task."""
        return {}

    def load_once(self, name: str, load: Callable[[], T]) -> T:
        """Calls `load`, and caches its result for the other stages that share these options."""
        if name not in self._loaded:
            with collect_encoding_guesses() as guesses:
                self._loaded[name] = load(), guesses
        add_encoding_guesses(self._loaded[name][1])
        loaded: T = self._loaded[name][0]
        return loaded


class FrameOptions(Options):
    frames: int | None = Field(None, ge=1, le=limits.FRAMES)
    fps: float | None = Field(None, gt=0, allow_inf_nan=False)
    frame_pixels: int | None = Field(None, ge=32 * 32)
    video_input: VideoInput = "auto"

    @property
    def sampling(self) -> Sampling:
        """The frame count, frame rate and pixel limit with which to sample a video."""
        frames = self.frames or (_DEFAULT_CAP if self.fps else _DEFAULT_FRAMES)
        budget = _FRAME_PIXELS * _DEFAULT_CAP // max(frames, _DEFAULT_CAP)
        usual = None if self.video_input == "frames" else budget
        return Sampling(frames, self.fps, self.frame_pixels or usual)


@cache
def with_stage_options(options: type[Options], reads: bool, *controls: str) -> type[Options]:
    """Returns the options class, extended with a reader's options and a flag per control."""
    fields: dict[str, Any] = _READER_FIELDS if reads else {}
    fields = fields | dict.fromkeys(controls, (bool, False))
    added = {name: field for name, field in fields.items() if name not in options.model_fields}
    return create_model(options.__name__, __base__=options, **added) if added else options


def extract_options(metadata: Mapping[str, Any], known: Mapping[str, Any]) -> Mapping[str, Any]:
    """Returns the options in the harness's metadata, and raises for a misplaced or misspelt key."""
    values = metadata.get(METADATA_KEY, {})
    misplaced = [key for key in metadata if key in known]
    misspelt = get_close_matches(METADATA_KEY, [k for k in metadata if k != METADATA_KEY], 1, 0.7)
    if misplaced or misspelt or not isinstance(values, Mapping):
        raise InputError(
            f"The metadata key '{[*misplaced, *misspelt, METADATA_KEY][0]}' is not understood. "
            """Write options as --metadata '{"tellback": {"name": "value"}}'."""
        )
    return values


class _Task(Protocol):
    """The part of a task's definition that decides its options."""

    name: str
    options: type[Options]
    included_benchmarks: list[str]

    @property
    def default_options(self) -> dict[str, Any]: ...


def resolve_options(
    tasks: Sequence[_Task], names: Sequence[str], *layers: Mapping[str, Any]
) -> dict[str, Any]:
    """Merges the options for the `tasks` of one benchmark, whose names are `names`.

    From lowest to highest priority: those under the name of a benchmark that the tasks include,
    those in their YAML files, and then each layer's plain options and those under their own names.
    """

    def get_namespaced(layer: Mapping[str, Any], keys: Sequence[str]) -> list[Mapping[str, Any]]:
        """Returns the options that a layer nests under these benchmark or task names."""
        namespaces = list_option_namespaces(layer, tasks[0].options)
        return [layer[key] for key in keys if key in namespaces]

    included = [name for task in tasks for name in task.included_benchmarks]
    parts = [part for layer in layers for part in get_namespaced(layer, included)]
    parts += [task.default_options for task in tasks]
    for layer in layers:
        others = list_option_namespaces(layer, tasks[0].options)
        parts.append({name: value for name, value in layer.items() if name not in others})
        parts += get_namespaced(layer, [*names, *(task.name for task in tasks)])
    return {name: value for part in parts for name, value in part.items() if value is not None}


def list_option_namespaces(layer: Mapping[str, Any], options: type[Options] = Options) -> list[str]:
    """Returns the keys that name a benchmark or a task, with its own options below them."""
    return [k for k, v in layer.items() if isinstance(v, Mapping) and k not in options.model_fields]


def user_path(name: str | Path) -> Path:
    """Returns an option's value as a path, with `~` expanded."""
    return Path(name).expanduser()
