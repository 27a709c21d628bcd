"""Generation settings, normalised so that every backend reads them in the same way."""

from collections.abc import Mapping
from copy import deepcopy
from difflib import get_close_matches
from typing import Any, Self, TypeVar

from more_itertools import always_iterable
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from tellback.utils.errors import InputError
from tellback.utils.secrets import HIDDEN, looks_like_api_key, wrap_secrets

THINKING_BUDGET = 8192
_LIMIT_ALIASES = ("max_tokens", "max_new_tokens", "max_completion_tokens")
# Backends drop or pass on a name that they do not know, so only a near miss can be refused.
_COMMON_NAMES = (
    *("until", "temperature", "max_gen_toks", "do_sample", *_LIMIT_ALIASES, "seed", "stop"),
    *("top_p", "top_k", "min_p", "typical_p", "num_beams", "min_tokens", "min_new_tokens"),
    *("repetition_penalty", "repeat_penalty", "presence_penalty", "frequency_penalty"),
    *("encoder_repetition_penalty", "length_penalty", "reasoning_effort", "max_think_toks"),
)
Fields = TypeVar("Fields", bound=BaseModel)


class _Limits(BaseModel, strict=True):
    """The ranges of the values that a user gives."""

    max_gen_toks: int = Field(gt=0, description="a whole number above 0")
    temperature: float = Field(ge=0, description="a number of 0 or more")
    max_think_toks: int | None = Field(None, ge=0, description="a whole number of 0 or more")


def parse_fields(model: type[Fields], values: Mapping[str, Any], where: str = "") -> Fields:
    """Parses values into a pydantic model. Raises InputError for the first invalid value, with its
    field's description as advice. `where` is a phrase such as " in --model_args"."""
    try:
        return model.model_validate(values)
    except ValidationError as error:
        name = str(error.errors()[0]["loc"][0])
        wanted = model.model_fields[name].description
        shown = HIDDEN if looks_like_api_key(str(values[name])) else repr(values[name])
        raise InputError(f"{name} is {shown}{where}. Give {wanted}.") from None


class Decoding(BaseModel):
    """Generation settings. Others, such as `top_p`, go to the backend unchanged."""

    model_config = ConfigDict(extra="allow", frozen=True)

    until: Any = []  # the harness's default would end a reply at its first blank line
    temperature: float = 0.0
    max_gen_toks: int = 256
    do_sample: bool = False
    # Reply with the mean of these ratings under the model's probabilities.
    expected_over: list[int] | None = None
    may_reply_instead: bool = False  # in text, where those probabilities cannot be had
    max_think_toks: int | None = None  # for reasoning, on top of max_gen_toks
    # What a benchmark puts in place of a checkpoint's generation defaults.
    defaults: dict[str, Any] = Field(default={}, exclude=True)

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """Validates generation settings from a task or a user, and normalises their names."""
        if "enable_thinking" in values:
            raise InputError(
                "enable_thinking is a model argument. Move it to --model_args or --reader_args."
            )
        for name in values.keys() - set(_COMMON_NAMES):
            if nearest := get_close_matches(name, _COMMON_NAMES, n=1, cutoff=0.85):
                raise InputError(
                    f"Unknown generation setting '{name}'. Did you mean '{nearest[0]}'?"
                )
        settings = cls().as_kwargs() | {
            k: v for k, v in wrap_secrets(values).items() if k not in _LIMIT_ALIASES
        }
        for alias in _LIMIT_ALIASES:
            if alias in values:
                settings["max_gen_toks"] = values[alias]
        temperature = parse_fields(_Limits, settings).temperature
        sampled = bool(values.get("do_sample", temperature > 0))
        if sampled and not temperature:
            raise InputError("do_sample needs a temperature above 0. Add one to --gen_kwargs.")
        return cls.model_validate(
            settings | {"do_sample": sampled, "temperature": temperature if sampled else 0.0}
        )

    def as_kwargs(self) -> dict[str, Any]:
        """Returns a copy of the settings as the harness takes them, and as cache keys hash them."""
        unset = {name for name in ("expected_over", "may_reply_instead") if not getattr(self, name)}
        # Pydantic would hand a `Secret` back as plain text.
        return self.model_dump(exclude={"max_think_toks", *unset}) | deepcopy(self.extras)

    @property
    def extras(self) -> dict[str, Any]:
        """The settings that have no field here, such as `top_p`."""
        return dict(self.model_extra or {})

    @property
    def thinking_budget(self) -> int:
        """The tokens that a model may spend on reasoning."""
        return THINKING_BUDGET if self.max_think_toks is None else self.max_think_toks

    def with_changes(self, **changes: Any) -> Self:
        """Returns a copy with these settings changed."""
        return self.model_copy(update=changes)

    def truncate_at_stop(self, text: str) -> str:
        for stop in filter(None, always_iterable(self.until)):
            text = text.split(stop)[0]
        return text

    @property
    def without_mean_rating(self) -> Self:
        """These settings without the request for a probability-weighted mean rating."""
        return self.with_changes(expected_over=None, may_reply_instead=False)

    def without_probabilities(self, why: str) -> Self:
        """Returns the settings for a backend that gives no token probabilities, for the reason
        `why`. Raises InputError if the mean of a rating is required."""
        if self.expected_over and not self.may_reply_instead:
            raise InputError(
                "The option `expected` needs the model's probabilities, which `tellback run` gets "
                f"from the packed path, from vLLM and from servers with top_logprobs; {why}. "
                "Leave it out."
            )
        return self.without_mean_rating
