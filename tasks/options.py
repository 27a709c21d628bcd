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
_FRAME_PIXELS = 1280 * 720  # more frames than the default cap share the pixels of that many


_IS_PATH, _NAMES_THE_SET = "path", "name"
IS_OF_THE_PROMPT = "prompt"  # marks an option that does nothing but word the request for a caption
# An option that may name a file. A run records its whole path.
PathOption = Annotated[str | None, _IS_PATH]
QuestionsPerItem = Annotated[int | None, Field(ge=1)]
WordLimits = Annotated[
    list[PositiveInt] | None,
    BeforeValidator(lambda given: _listed(given) or None),
    AfterValidator(lambda counts: counts and sorted(set(counts))),
]
_OF_A_READER = {
    "captions": (PathOption, None),
    "questions_per_item": (QuestionsPerItem, None),
    "word_limits": (WordLimits, None),
}
T = TypeVar("T")


def _listed(given: object) -> list[object]:
    """A list, one value, or values with commas between them."""
    if isinstance(given, str):
        return [*given.strip("[] ").replace(",", " ").split()]
    return list(always_iterable(given))


class Options(BaseModel):
    """Each benchmark subclasses this with its own options."""

    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)

    data: PathOption = None
    name: Annotated[str | None, _NAMES_THE_SET] = None
    allow_missing: bool = False
    allow_unfinished: bool = False
    sample_seed: int = 0
    split_is_a_part: ClassVar[bool] = True  # the option `split` picks a part of the set
    _loaded: dict[str, tuple[Any, list[EncodingGuess]]] = PrivateAttr(default_factory=dict)

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Self:
        for name in given:
            if name not in cls.model_fields:
                raise unknown_name_error("option", name, cls.model_fields)
        plain = {k: os.fspath(v) if isinstance(v, Path) else v for k, v in given.items()}
        try:
            return cls.model_validate({k: v for k, v in plain.items() if v is not None})
        except ValidationError as error:
            first = error.errors()[0]
            subject = (
                f"Option '{first['loc'][0]}' is {excerpt(first['input'])}"
                if first["loc"]
                else "Options"
            )
            raise InputError(f"{subject}: {first['msg'].removeprefix('Value error, ')}.") from None

    @classmethod
    def with_paths_from(cls, folder: Path, values: Mapping[str, Any]) -> dict[str, Any]:
        """The values, with the whole path of each file that they name from `folder`."""
        named = {n for n, field in cls.model_fields.items() if _IS_PATH in field.metadata}
        paths = {n: folder / user_path(str(values[n])) for n in named if values.get(n)}
        return {**values, **{n: str(path.absolute()) for n, path in paths.items() if path.exists()}}

    @classmethod
    def set_name(cls, values: Mapping[str, Any], *, is_own: bool) -> str | None:
        """The option `name`, or else the name of a user's own file or folder."""
        if values.get("name") and _NAMES_THE_SET in cls.model_fields["name"].metadata:
            return str(values["name"])
        if not (is_own and values.get("data")):
            return None
        path = Path(values["data"])
        if path.stem in ("questions", "claims") and path.suffix:  # the usual file of a set's folder
            return path.parent.name or path.stem
        return path.stem if re.fullmatch(r"\.[a-zA-Z]+", path.suffix) else path.name

    def with_whole_paths(self) -> dict[str, Any]:
        """The options as a record that stays true in another working folder."""
        return self.with_paths_from(Path(), self.model_dump())

    def prompt_options(self) -> list[str]:
        """Those that were given, and that only captioning uses."""
        fields = type(self).model_fields
        return sorted(n for n in self.model_fields_set if IS_OF_THE_PROMPT in fields[n].metadata)

    def generation_kwargs(self, task_config: Mapping[str, Any]) -> dict[str, Any]:
        """Decoding settings that these options call for."""
        return {}

    def once(self, name: str, load: Callable[[], T]) -> T:
        """What `load` gives, kept for the other stages that share these options."""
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
        frames = self.frames or (_DEFAULT_CAP if self.fps else _DEFAULT_FRAMES)
        budget = _FRAME_PIXELS * _DEFAULT_CAP // max(frames, _DEFAULT_CAP)
        usual = None if self.video_input == "frames" else budget
        return Sampling(frames, self.fps, self.frame_pixels or usual)


@cache
def with_stage_options(options: type[Options], reads: bool, *controls: str) -> type[Options]:
    """Adds the options that a task needs for its place in a chain, and for its controls."""
    fields: dict[str, Any] = _OF_A_READER if reads else {}
    fields = fields | dict.fromkeys(controls, (bool, False))
    added = {name: field for name, field in fields.items() if name not in options.model_fields}
    return create_model(options.__name__, __base__=options, **added) if added else options


def extract_options(metadata: Mapping[str, Any], known: Mapping[str, Any]) -> Mapping[str, Any]:
    """The options in the harness's metadata. Misplaced ones would silently keep the defaults."""
    given = metadata.get(METADATA_KEY, {})
    misplaced = [key for key in metadata if key in known]
    misspelt = get_close_matches(METADATA_KEY, [k for k in metadata if k != METADATA_KEY], 1, 0.7)
    if misplaced or misspelt or not isinstance(given, Mapping):
        raise InputError(
            f"The metadata key '{[*misplaced, *misspelt, METADATA_KEY][0]}' is not understood. "
            """Write options as --metadata '{"tellback": {"name": "value"}}'."""
        )
    return given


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
    """The options that are meant for the `tasks` of one benchmark, which goes by `names`.

    From the weakest: those under the name of a benchmark that the tasks include, those in their
    YAML files, and then each layer's plain options and those under one of their own names.
    """

    def under(layer: Mapping[str, Any], keys: Sequence[str]) -> list[Mapping[str, Any]]:
        return [
            layer[key] for key in keys if key in list_option_namespaces(layer, tasks[0].options)
        ]

    included = [name for task in tasks for name in task.included_benchmarks]
    parts = [part for layer in layers for part in under(layer, included)]
    parts += [task.default_options for task in tasks]
    for layer in layers:
        others = list_option_namespaces(layer, tasks[0].options)
        parts.append({name: value for name, value in layer.items() if name not in others})
        parts += under(layer, [*names, *(task.name for task in tasks)])
    return {name: value for part in parts for name, value in part.items() if value is not None}


def list_option_namespaces(given: Mapping[str, Any], options: type[Options] = Options) -> list[str]:
    """The keys that name a benchmark or a task, with its own options below them."""
    return [k for k, v in given.items() if isinstance(v, Mapping) and k not in options.model_fields]


def user_path(name: str | Path) -> Path:
    """A path from an option, where no shell has expanded `~`."""
    return Path(name).expanduser()
