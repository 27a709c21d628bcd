"""How one stage's requests are put to one model, so that every back end gives one result."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from tellback.models.checkpoint.chat_format import ChatFormat, CheckpointDefaults
from tellback.models.generation import Decoding
from tellback.utils.errors import InputError
from tellback.utils.reasoning import opens_reasoning

# Generation defaults that change a reply, each with the value at which it does nothing.
NEUTRAL = {
    **{"repetition_penalty": 1.0, "no_repeat_ngram_size": 0, "num_beams": 1, "min_new_tokens": 0},
    **{"suppress_tokens": [], "begin_suppress_tokens": [], "bad_words_ids": []},
}
_WHEN_SAMPLING = ("top_k", "top_p", "min_p")
_TOP_K_OF_TRANSFORMERS = 50  # its default where a checkpoint names none; vLLM has no default
THINKING_ARGUMENTS = ("enable_thinking", "chat_template_args", "think_end_token")


@dataclass(frozen=True)
class RequestSettings:
    asked: Decoding  # by the task and the command
    decoding: Decoding  # with the defaults that apply filled in
    is_reader: bool = False
    thinking: bool | None = None  # the switch, if the user or a reader's default has set it
    template_args: Mapping[str, Any] = field(default_factory=dict)
    end_marker: str | None = None  # of reasoning, if the user has named one
    doubled_bos: str = ""  # dropped from a prompt with images, since the processor adds it again
    prompt_opens_reasoning: bool = False

    @classmethod
    def resolve(
        cls,
        asked: Decoding,
        args: Mapping[str, Any],
        checkpoint: CheckpointDefaults | None,
        *,
        is_reader: bool,
        templated: bool,
        shows_images: bool,
    ) -> Self:
        """Combines the task's decoding, the model's arguments and its checkpoint's defaults."""
        given = template_arguments(args)
        thinking, end_marker = given.get("enable_thinking"), _end_marker(args, checkpoint)
        settings = cls(asked, asked, is_reader, thinking, given, end_marker)
        if checkpoint is None:
            return settings
        defaults = defaults_in_force(checkpoint, sampled=asked.do_sample) | asked.defaults
        settings = replace(settings, decoding=asked.but(**defaults | asked.extras))
        return settings._with_template(checkpoint.chat, shows_images) if templated else settings

    def _with_template(self, chat: ChatFormat, shows_images: bool) -> Self:
        if shows_images:
            chat.check_template("This model")
        switches, thinking, given = chat.switches(), self.thinking, dict(self.template_args)
        if thinking is None and self.is_reader and not given.keys() & set(switches):
            thinking = False
        if thinking is not None:
            given = dict.fromkeys(switches, thinking) | given
        prompt, switched_off = chat.sample(given), given | dict.fromkeys(switches, False)
        opens = opens_reasoning(prompt)
        reasons = self.asked.expected_over and (opens or prompt != chat.sample(switched_off))
        if reasons and not self.asked.may_reply_instead:
            raise InputError(
                "The option `expected` is not for a local model that reasons before it "
                "answers. Add enable_thinking=False to --model_args, or leave the option out."
            )
        return replace(
            self,
            decoding=self.decoding.for_text if reasons else self.decoding,
            thinking=thinking if switches else None,
            template_args=given,
            doubled_bos=chat.doubled_bos() if shows_images else "",
            prompt_opens_reasoning=opens,
        )


def arguments_of(lm: object) -> dict[str, Any]:
    """The arguments about thinking with which a harness model was built."""
    return {name: v for name in THINKING_ARGUMENTS if (v := getattr(lm, name, None)) is not None}


def template_arguments(args: Mapping[str, Any]) -> dict[str, Any]:
    given = args.get("chat_template_args") or {}
    if not isinstance(given, Mapping):
        raise InputError(
            "chat_template_args must be a mapping. Write the model's arguments as JSON, as in "
            """'{"pretrained": "NAME", "chat_template_args": {"name": "value"}}'."""
        )
    others = {name: value for name, value in given.items() if name != "enable_thinking"}
    named = [source.get("enable_thinking") for source in (args, given)]
    if (switch := next((value for value in named if value is not None), None)) is None:
        return others
    if switch not in (True, False):
        raise InputError(f"enable_thinking is {switch!r}. Give True or False.")
    return others | {"enable_thinking": bool(switch)}


def effective(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Leaves out the settings that do nothing."""
    return {name: value for name, value in settings.items() if value != NEUTRAL.get(name)}


def defaults_in_force(checkpoint: CheckpointDefaults, *, sampled: bool) -> dict[str, Any]:
    """The generation defaults that transformers would apply, and that change a reply."""
    names, defaults = [*NEUTRAL, *(_WHEN_SAMPLING if sampled else ())], checkpoint.generation
    found = {name: defaults[name] for name in names if defaults.get(name) is not None}
    return ({"top_k": _TOP_K_OF_TRANSFORMERS} if sampled else {}) | effective(found)


def _end_marker(args: Mapping[str, Any], checkpoint: CheckpointDefaults | None) -> str | None:
    marker = args.get("think_end_token")
    if not str(marker).isdigit():
        return str(marker) if marker else None
    if checkpoint is None:
        raise InputError("This back end returns no token ids. Give think_end_token as text.")
    return str(checkpoint.chat.tokenizer.decode([int(str(marker))]))
