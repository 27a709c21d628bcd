"""How any model of the harness is checked and asked. Each other kind overrides what differs."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from difflib import get_close_matches
from functools import partial
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel, Field

from tellback.models.checkpoint.chat_format import (
    CLIP_PLACEHOLDER,
    PLACEHOLDER,
    ChatFormat,
    ChatTemplate,
    CheckpointDefaults,
)
from tellback.models.generation import Decoding, validated
from tellback.models.prompt import Request
from tellback.models.settings import THINKING_ARGUMENTS, RequestSettings, template_arguments
from tellback.models.video import VideoInput, VideoMode
from tellback.utils.errors import InputError

if TYPE_CHECKING:
    from tellback.models.spec import ModelSpec

HF_ARGUMENTS = {"token", "attn_implementation", "device_map", "cache_dir", "use_kernels"}
# Arguments that are valid although no back end's constructor names them.
EXTRA_ARGUMENTS = {
    *(*HF_ARGUMENTS, *THINKING_ARGUMENTS, "processor", "peft", "ignore_weights"),
    *("api_key", "max_wait", "image_max_side", "max_image_bytes"),
}
_LEAST_SHARE, _AUTO_SHARE = 8, 64  # in groups
_COUNT: Any = Field(1, gt=0, description="a whole number above 0")


class Parallelism(BaseModel):
    """The arguments that say how many GPUs a model takes."""

    data_parallel_size: int = _COUNT
    tensor_parallel_size: int = _COUNT
    pipeline_parallel_size: int = _COUNT

    @classmethod
    def of(cls, spec: "ModelSpec") -> "Parallelism":
        return validated(cls, spec.args, f" in {spec.flag}")

    @property
    def gpus_of_an_engine(self) -> int:
        return self.tensor_parallel_size * self.pipeline_parallel_size


class Backend:
    """It holds no state. A method takes a `spec` before the model loads, and an `lm` after."""

    # Before the model loads

    def check_model(self, spec: "ModelSpec") -> None:
        """Raises if this is no model that tellback can ask."""

    def check_arguments(self, spec: "ModelSpec") -> None:
        """Most back ends pass unknown arguments on or drop them, so only near misses fail."""
        parameters = parameters_of(spec.model_class)
        known = self._known_arguments(spec, EXTRA_ARGUMENTS | parameters)
        for name in spec.args.keys() - known:
            if nearest := "".join(get_close_matches(name, known, n=1, cutoff=0.86)):
                raise InputError(f"Unknown name '{name}' in {spec.flag}. Use '{nearest}'.")
        if template_arguments(spec.args):
            self._check_template_arguments(spec)

    def _known_arguments(self, spec: "ModelSpec", usual: set[str]) -> set[str]:
        return usual

    def _check_template_arguments(self, spec: "ModelSpec") -> None:
        if "enable_thinking" not in parameters_of(spec.model_class):
            raise InputError(
                f"--{spec.role} {spec.backend} cannot pass enable_thinking or chat_template_args "
                "to a chat template. Use hf, vllm or local-chat-completions, or leave them out."
            )

    def check_decoding(self, decoding: Decoding) -> None:
        """Raises if the back end lacks one of these settings."""

    def takes_images(self, spec: "ModelSpec") -> bool:
        model = spec.backend if spec.in_memory else spec.model_class
        return bool(getattr(model, "MULTIMODAL", False))

    def default_video_mode(self, spec: "ModelSpec") -> VideoMode:
        return "timed_frames" if self.why_no_native_video(spec) else "native"

    def why_no_native_video(self, spec: "ModelSpec") -> str | None:
        return "its back end takes only images"

    def checkpoint_defaults(self, spec: "ModelSpec") -> CheckpointDefaults | None:
        """None unless the checkpoint's files are on this machine."""
        return None

    def accounts_for_weights(self) -> bool:
        """Whether tellback loads the checkpoint itself, with all that belongs to it."""
        return False

    def can_be_tried_early(self) -> bool:
        """Whether a trial request is cheap enough to send while another model is loaded."""
        return False

    def create(self, spec: "ModelSpec", args: dict[str, Any]) -> Any:
        """The harness's model, made by its own constructor."""
        # Not every back end understands the batch size "auto".
        placement = {"batch_size": spec.batch_size or 1, "device": spec.device}
        return spec.model_class.create_from_arg_obj(args, placement)

    # GPUs and workers

    def gpus_of_processes(
        self, spec: "ModelSpec", visible: Callable[[], list[str]]
    ) -> Sequence[list[str] | None]:
        """The GPUs of each child process that the model runs in. Most models need no such child."""
        return []

    def gpu_shares(self, spec: "ModelSpec", visible: Callable[[], list[str]]) -> dict[str, float]:
        """Returns the share of each GPU's memory that the model may take. Most may take all."""
        if spec.device == "cpu":
            return {}
        gpus, index = visible(), str(spec.device).partition(":")[2]
        is_spread = spec.args.get("parallelize") or spec.args.get("device_map")
        if index and not is_spread:
            gpus = gpus[int(index) :][:1]
        return dict.fromkeys(gpus, 1.0)

    def gpus_of_actor(self, spec: "ModelSpec", nodes: Sequence[int], actors: int) -> int:
        """How many GPUs a Ray actor asks for, given how many each node has."""
        return 0 if spec.device == "cpu" else self._gpus_of_a_copy(spec, nodes, actors)

    def _gpus_of_a_copy(self, spec: "ModelSpec", nodes: Sequence[int], actors: int) -> int:
        if spec.args.get("parallelize") or spec.args.get("device_map"):
            # The most that all actors can have, since none can span two nodes.
            counts = range(max(nodes), 0, -1)
            return next((n for n in counts if sum(node // n for node in nodes) >= actors), 1)
        sizes = Parallelism.of(spec)
        return sizes.data_parallel_size * sizes.gpus_of_an_engine

    def groups_in_a_share(self, spec: "ModelSpec") -> int:
        """How many captions or images are worth sending to a worker at once."""
        size = str(spec.batch_size)
        return max(_LEAST_SHARE, 2 * int(size)) if size.isdigit() else _AUTO_SHARE

    # Once the model is loaded

    def tokenizer(self, lm: Any) -> Any:
        """The tokenizer in which the model counts its limits, or None if that is not known."""
        return None

    def defaults_of(self, lm: Any) -> CheckpointDefaults | None:
        return None

    def chat_template(self, lm: Any, arguments: Mapping[str, Any]) -> ChatTemplate | None:
        """The model's chat template, unless it has none."""
        from lm_eval.api.model import LM

        chat = ChatFormat.of(lm)
        lacks_one = hasattr(chat.processor, "chat_template") and not chat.has_template
        is_inherited = type(lm).apply_chat_template is LM.apply_chat_template
        return None if lacks_one or is_inherited else lm.apply_chat_template

    def user_message(self, lm: Any, request: Request) -> str:
        """The prompt's text, with a slot for each image."""
        prompt, video = request.prompt, request.video
        if not (prompt.images or getattr(lm, "MULTIMODAL", False)):
            return prompt.text
        text, tokens = prompt.text, [PLACEHOLDER, getattr(lm, "image_token", None)]
        tokens += [getattr(ChatFormat.of(lm).processor, "video_token", None)] if video else []
        for token in set(filter(None, tokens)):
            # A zero-width space keeps an "<image>" in the data from being taken for a slot.
            text = text.replace(token, f"{token[0]}\u200b{token[1:]}")
        if video is None or video.mode == "frames":
            return PLACEHOLDER * prompt.images + text
        if video.mode == "native":
            return CLIP_PLACEHOLDER + text
        return "".join(label + PLACEHOLDER for label in video.labels) + f"\n{text}"

    def kept_system_message(self, context: Any, system: str) -> bool:
        """A template without a system role drops that message."""
        return not isinstance(context, str) or system.strip() in context

    def reasoning_budget(self, lm: Any, decoding: Decoding) -> int:
        return decoding.budget

    def check_lengths(
        self, lm: Any, contexts: Iterable[tuple[str, Any]], max_gen_toks: int
    ) -> None:
        """Refuses the (id, context) pairs whose start the harness would cut off."""

    # Under the stock `lm_eval`, where the harness sends the requests

    def check_stock_call(self, *, templated: bool, shows_images: bool) -> None:
        """Raises if the harness would lose a part of each request."""

    def stock_video_mode(self, asked: VideoInput) -> VideoMode:
        """The harness carries only images."""
        if asked == "native":
            raise no_stock_video(asked, offered="timed_frames or frames")
        return "timed_frames" if asked == "auto" else asked

    def stock_warnings(self, lm: Any) -> list[str]:
        return []

    def stock_decoding(self, settings: RequestSettings, checkpoint: CheckpointDefaults) -> Decoding:
        """What the harness must be given for the model to decode as `settings` say."""
        return settings.decoding

    def stock_strips_reasoning(self, *, shows_images: bool) -> bool:
        """Whether the harness returns only what follows `think_end_token`, without saying so."""
        return True

    def stock_lost_markers(
        self, lm: Any, end_marker: str | None, *, shows_images: bool
    ) -> list[str]:
        """The markers of reasoning that the harness drops from a reply."""
        return []

    def stock_hides_failures(self) -> bool:
        """Whether the harness returns an empty reply for a failed request."""
        return False


class UnknownBackend(Backend):
    """An object that is no model. Also the stock command's model, if a task cannot see it."""

    def check_model(self, spec: "ModelSpec") -> None:
        if spec.in_memory:
            raise InputError(
                f"The {spec.role} is a {spec.model_class.__name__}. Give a back end's name, a "
                "harness model or a transformers model."
            )


def parameters_of(model_class: Any) -> set[str]:
    names = (inspect.signature(parent.__init__).parameters for parent in model_class.__mro__)
    return set().union(*names) - {"self", "args", "kwargs"}


def template_of_checkpoint(lm: Any, arguments: Mapping[str, Any]) -> ChatTemplate | None:
    """The tokenizer's or processor's template, applied here instead of by the harness."""
    if not (chat := ChatFormat.of(lm)).has_template:
        return None
    lm.chat_applied = True  # or the harness would look for image slots itself
    return partial(chat.apply, arguments)


def no_stock_video(asked: VideoInput, offered: str) -> InputError:
    return InputError(
        f"Under lm_eval, this back end cannot take video_input={asked}. Use `tellback run video`, "
        f"or set video_input to {offered}."
    )
