"""How one stage's requests are put to one model, so that every back end gives one result."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from tellback.models.backends import Abilities, abilities
from tellback.models.chat_format import ChatFormat
from tellback.models.generation import Decoding
from tellback.utils.errors import InputError
from tellback.utils.reasoning import opens_reasoning

# Generation defaults that change a reply, each with the value at which it does nothing.
NEUTRAL = {
    **{"repetition_penalty": 1.0, "no_repeat_ngram_size": 0, "num_beams": 1, "min_new_tokens": 0},
    **{"suppress_tokens": [], "begin_suppress_tokens": [], "bad_words_ids": []},
}
_WHEN_SAMPLING = ("top_k", "top_p", "min_p")
_TOP_K_OF_TRANSFORMERS = 50  # it applies where a checkpoint names none, and vLLM's does not
THINKING_ARGUMENTS = ("enable_thinking", "chat_template_args", "think_end_token")


@dataclass(frozen=True)
class CheckpointDefaults:
    """What a local checkpoint's small files say of it."""

    chat: ChatFormat
    generation_defaults: Mapping[str, Any]

    @classmethod
    def of(cls, lm: Any) -> "CheckpointDefaults":
        if abilities(lm).uses_vllm:
            return cls(ChatFormat.of(lm), lm.model.model_config.try_get_generation_config())
        config = getattr(lm.model, "generation_config", None)
        return cls(ChatFormat.of(lm), config.to_diff_dict() if config else {})


@dataclass(frozen=True)
class RequestSettings:
    decoding: Decoding  # with the defaults that apply filled in
    is_reader: bool = False
    thinking: bool | None = None  # the switch, where the user or a reader's default has set it
    template_args: Mapping[str, Any] = field(default_factory=dict)
    end_marker: str | None = None
    doubled_bos: str = ""
    # Where these requests differ from those that the harness alone would make. They join the key
    # of each reply, so a stored reply is reused only if the model would be asked the same.
    departures: Mapping[str, Any] = field(default_factory=dict)


def arguments_of(lm: object) -> dict[str, Any]:
    """The arguments about thinking with which a harness model was built."""
    return {name: v for name in THINKING_ARGUMENTS if (v := getattr(lm, name, None)) is not None}


def conditions(
    can: Abilities,
    traits: CheckpointDefaults | None,
    args: Mapping[str, Any],
    asked: Decoding,
    *,
    is_reader: bool,
    templated: bool,
    shows_images: bool,
) -> RequestSettings:
    given = template_arguments(args)
    thinking, end_marker = given.get("enable_thinking"), _end_marker(args, traits)
    departures: dict[str, Any] = {"think_end_token": end_marker} if end_marker else {}
    if traits is None:
        departures |= {"template": given} if given and can.is_served else {}
        return RequestSettings(asked, is_reader, thinking, given, end_marker, "", departures)

    decoding = _with_defaults(asked, traits.generation_defaults)
    by_harness = {} if can.uses_vllm else _defaults(traits.generation_defaults, asked.do_sample)
    if (own := effective(decoding.extras)) != effective(by_harness | asked.extras):
        departures["decoding"] = own
    chat, bos = traits.chat, ""
    if templated:
        switches = chat.switches()
        if thinking is None and is_reader and switches and not given.keys() & set(switches):
            thinking = False
        given = dict.fromkeys(switches if thinking is not None else [], thinking) | given
        thinking = thinking if switches else None
        prompt = chat.sample(given)
        if prompt != chat.sample(_given_by_harness(can, chat, args)):
            departures["template"] = given
        if opens_reasoning(prompt):
            departures["prompt_opens_reasoning"] = True
        if bos := chat.doubled_bos() if shows_images else "":
            departures["one_bos"] = True
        off = chat.sample(given | dict.fromkeys(switches, False))
        if asked.expected_over and (opens_reasoning(prompt) or prompt != off):
            raise InputError(
                "The option `expected` reads the first token of a reply, and this model reasons "
                "first. Add enable_thinking=False to --model_args, or leave the option out."
            )
    return RequestSettings(decoding, is_reader, thinking, given, end_marker, bos, departures)


def template_arguments(args: Mapping[str, Any]) -> dict[str, Any]:
    given = args.get("chat_template_args") or {}
    if not isinstance(given, Mapping):
        raise InputError(
            "chat_template_args must be a mapping. Write the model's arguments as JSON, as in "
            """'{"pretrained": "NAME", "chat_template_args": {"name": "value"}}'."""
        )
    own = {name: value for name, value in given.items() if name != "enable_thinking"}
    named = [source.get("enable_thinking") for source in (args, given)]
    if (switch := next((value for value in named if value is not None), None)) is None:
        return own
    if switch not in (True, False):
        raise InputError(f"enable_thinking is {switch!r}. Give True or False.")
    return own | {"enable_thinking": bool(switch)}


def effective(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Without those that do nothing."""
    return {name: value for name, value in settings.items() if value != NEUTRAL.get(name)}


def _given_by_harness(can: Abilities, chat: ChatFormat, args: Mapping[str, Any]) -> dict[str, Any]:
    if chat.sees:
        return {}
    overwritten = {"enable_thinking": args.get("enable_thinking")} if can.uses_vllm else {}
    return template_arguments(args) | overwritten


def _end_marker(args: Mapping[str, Any], traits: CheckpointDefaults | None) -> str | None:
    marker = args.get("think_end_token")
    if not str(marker).isdigit():
        return str(marker) if marker else None
    if traits is None:
        raise InputError("This back end returns no token ids. Give think_end_token as text.")
    return str(traits.chat.tokenizer.decode([int(str(marker))]))


def _defaults(checkpoint: Mapping[str, Any], sampled: bool) -> dict[str, Any]:
    names = [*NEUTRAL, *(_WHEN_SAMPLING if sampled else ())]
    found = {name: checkpoint[name] for name in names if checkpoint.get(name) is not None}
    return ({"top_k": _TOP_K_OF_TRANSFORMERS} if sampled else {}) | effective(found)


def _with_defaults(asked: Decoding, checkpoint: Mapping[str, Any]) -> Decoding:
    return asked.but(**_defaults(checkpoint, asked.do_sample) | asked.defaults | asked.extras)
