"""Resolves the decoding and chat settings of a stage, so that all backends apply the same ones."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from tellback.models.checkpoint.chat_format import ChatFormat, CheckpointDefaults
from tellback.models.generation import Decoding
from tellback.utils.errors import InputError
from tellback.utils.reasoning import opens_reasoning

# Generation defaults that change a reply, each with the value at which it does nothing.
_NEUTRAL_VALUES = {
    **{"repetition_penalty": 1.0, "no_repeat_ngram_size": 0, "num_beams": 1, "min_new_tokens": 0},
    **{"suppress_tokens": [], "begin_suppress_tokens": [], "bad_words_ids": []},
}
_SAMPLING_DEFAULTS = ("top_k", "top_p", "min_p")
_TOP_K_OF_TRANSFORMERS = 50  # used if a checkpoint names none; vLLM has no default
THINKING_ARGUMENTS = ("enable_thinking", "chat_template_args", "think_end_token")


@dataclass(frozen=True)
class RequestSettings:
    requested: Decoding  # by the task and the command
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
        """Combines the task's decoding, the model's arguments and the checkpoint's defaults."""
        template_args = extract_template_arguments(args)
        thinking = template_args.get("enable_thinking")
        end_marker = _read_end_marker(args, checkpoint)
        settings = cls(asked, asked, is_reader, thinking, template_args, end_marker)
        if checkpoint is None:
            return settings
        defaults = get_generation_defaults(checkpoint, sampled=asked.do_sample) | asked.defaults
        settings = replace(settings, decoding=asked.with_changes(**defaults | asked.extras))
        if not templated:
            return settings
        return settings._add_template_settings(checkpoint.chat, shows_images)

    def _add_template_settings(self, chat: ChatFormat, shows_images: bool) -> Self:
        """Returns these settings, completed with the thinking switch and the BOS handling that the
        chat template needs. A reader's thinking is off unless the user turns it on."""
        if shows_images:
            chat.check_template("This model")
        switches = chat.find_thinking_switches()
        thinking, arguments = self.thinking, dict(self.template_args)
        if thinking is None and self.is_reader and not arguments.keys() & set(switches):
            thinking = False
        if thinking is not None:
            arguments = dict.fromkeys(switches, thinking) | arguments
        prompt, switched_off = (
            chat.render_sample(arguments),
            arguments | dict.fromkeys(switches, False),
        )
        opens = opens_reasoning(prompt)
        rates_after_reasoning = False
        if self.requested.expected_over:
            rates_after_reasoning = opens or prompt != chat.render_sample(switched_off)
        if rates_after_reasoning and not self.requested.may_reply_instead:
            raise InputError(
                "The option `expected` is not for a local model that reasons before it "
                "answers. Add enable_thinking=False to --model_args, or leave the option out."
            )
        return replace(
            self,
            decoding=self.decoding.without_mean_rating if rates_after_reasoning else self.decoding,
            thinking=thinking if switches else None,
            template_args=arguments,
            doubled_bos=chat.find_doubled_bos() if shows_images else "",
            prompt_opens_reasoning=opens,
        )


def get_thinking_arguments(lm: object) -> dict[str, Any]:
    """Returns the thinking arguments with which a harness model was constructed."""
    return {name: v for name in THINKING_ARGUMENTS if (v := getattr(lm, name, None)) is not None}


def extract_template_arguments(args: Mapping[str, Any]) -> dict[str, Any]:
    """Extracts the chat template's arguments, including `enable_thinking`, from model arguments."""
    arguments = args.get("chat_template_args") or {}
    if not isinstance(arguments, Mapping):
        raise InputError(
            "chat_template_args must be a mapping. Write the model's arguments as JSON, as in "
            """'{"pretrained": "NAME", "chat_template_args": {"name": "value"}}'."""
        )
    others = {name: value for name, value in arguments.items() if name != "enable_thinking"}
    candidates = [source.get("enable_thinking") for source in (args, arguments)]
    if (switch := next((value for value in candidates if value is not None), None)) is None:
        return others
    if switch not in (True, False):
        raise InputError(f"enable_thinking is {switch!r}. Give True or False.")
    return others | {"enable_thinking": bool(switch)}


def drop_neutral_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the generation settings without those that have a neutral value."""
    return {name: value for name, value in settings.items() if value != _NEUTRAL_VALUES.get(name)}


def get_generation_defaults(checkpoint: CheckpointDefaults, *, sampled: bool) -> dict[str, Any]:
    """Returns the generation defaults that transformers would apply and that change a reply."""
    names = [*_NEUTRAL_VALUES, *_SAMPLING_DEFAULTS] if sampled else list(_NEUTRAL_VALUES)
    defaults = checkpoint.generation
    values = drop_neutral_settings(
        {name: defaults[name] for name in names if defaults.get(name) is not None}
    )
    return {"top_k": _TOP_K_OF_TRANSFORMERS} | values if sampled else values


def _read_end_marker(args: Mapping[str, Any], checkpoint: CheckpointDefaults | None) -> str | None:
    """Returns the argument `think_end_token` as text, decoding it if it is a token id."""
    marker = args.get("think_end_token")
    if not str(marker).isdigit():
        return str(marker) if marker else None
    if checkpoint is None:
        raise InputError("This backend returns no token ids. Give think_end_token as text.")
    return str(checkpoint.chat.tokenizer.decode([int(str(marker))]))
