"""The back ends that load a checkpoint on this machine: transformers and vLLM."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from difflib import get_close_matches
from typing import TYPE_CHECKING, Any

from more_itertools import always_iterable, chunked

from tellback.models.backends.base import (
    HF_ARGUMENTS,
    Backend,
    Parallelism,
    parameters_of,
    template_of_checkpoint,
)
from tellback.models.checkpoint.chat_format import ChatFormat, ChatTemplate, CheckpointDefaults
from tellback.models.generation import Decoding
from tellback.models.prompt import PromptTooLongError
from tellback.models.reply import Detokenizer
from tellback.models.settings import RequestSettings, defaults_in_force, effective
from tellback.utils.errors import InputError, first_few, unknown

if TYPE_CHECKING:
    from tellback.models.spec import ModelSpec

_DTYPES = ["auto", "float32", "bfloat16", "float16"]
_VLLM_SHARE = 256  # in groups
_RAY_CLUSTER = "ray"  # stands for the GPUs that Ray chooses
_RENAMED_IN_VLLM = {"min_new_tokens": "min_tokens"}
_SWITCHED_OFF = {"no_repeat_ngram_size": 0, "num_beams": 1}


class LocalBackend(Backend, ABC):
    """It has `pretrained` and a tokenizer, and the harness would cut off its long prompts."""

    def check_arguments(self, spec: "ModelSpec") -> None:
        super().check_arguments(spec)
        if not spec.args.get("pretrained"):
            raise InputError(
                f"{spec.flag} names no checkpoint. Add pretrained=NAME_OR_FOLDER."
                + f" For a server, add --{spec.role} local-chat-completions."
                * ("base_url" in spec.args)
            )
        if not self._has_dtype(spec, dtype := str(spec.args.get("dtype", "auto"))):
            raise unknown("dtype", dtype, _DTYPES)
        spec.checkpoint.check()

    @abstractmethod
    def _has_dtype(self, spec: "ModelSpec", name: str) -> bool: ...

    def _check_template_arguments(self, spec: "ModelSpec") -> None:
        """tellback applies the template itself, so any will do."""

    def checkpoint_defaults(self, spec: "ModelSpec") -> CheckpointDefaults:
        if spec.in_memory:
            return self.defaults_of(spec.backend)
        return spec.checkpoint.defaults()

    @abstractmethod
    def defaults_of(self, lm: Any) -> CheckpointDefaults: ...

    def _why_processor_takes_no_video(self, spec: "ModelSpec") -> str | None:
        chat = self.checkpoint_defaults(spec).chat
        if not getattr(chat.processor, "video_processor", None):
            return "it has no video processor"
        if spec.chat_template and not chat.has_a_place_for_video:
            return "its chat template has no place for a video"
        return None

    def tokenizer(self, lm: Any) -> Any:
        return lm.tokenizer

    def chat_template(self, lm: Any, arguments: Mapping[str, Any]) -> ChatTemplate | None:
        return template_of_checkpoint(lm, arguments) or super().chat_template(lm, arguments)

    def context_length(self, lm: Any) -> int:
        """Returns the most tokens that a prompt and its reply may have together."""
        return int(lm.max_length)

    def reasoning_budget(self, lm: Any, decoding: Decoding) -> int:
        if decoding.max_think_toks is not None:
            return decoding.budget
        # The default leaves the prompt as much room as the reasoning.
        return min(decoding.budget, max(0, self.context_length(lm) - decoding.max_gen_toks) // 2)

    def check_lengths(
        self, lm: Any, contexts: Iterable[tuple[str, Any]], max_gen_toks: int
    ) -> None:
        room = self.context_length(lm)
        if getattr(lm, "backend", "") != "seq2seq":
            room -= max_gen_toks
        # No tokenizer makes many more tokens than bytes, so most prompts need no tokenizing.
        lengths = {
            name: len(lm.tok_encode(context))
            for name, context in contexts
            if len(context.encode()) + 8 > room
        }
        if too_long := [name for name, length in lengths.items() if length > room]:
            raise PromptTooLongError(
                f"{len(too_long)} prompt(s) of up to {max(lengths.values())} tokens exceed the "
                f"{room} that the model has room for, and would lose their start: "
                f"{first_few(too_long)}. Raise max_length in that model's or reader's arguments, "
                "or shorten the captions or max_gen_toks (and max_think_toks, for a model that "
                "reasons)."
            )

    def stock_strips_reasoning(self, *, shows_images: bool) -> bool:
        return not shows_images


class TransformersBackend(LocalBackend):
    """Any subclass of the harness's `HFLM`. It may load and generate in a way of its own."""

    def _has_dtype(self, spec: "ModelSpec", name: str) -> bool:
        return name == "auto" or spec.checkpoint.is_torch_dtype(name)

    def defaults_of(self, lm: Any) -> CheckpointDefaults:
        config = getattr(lm.model, "generation_config", None)
        return CheckpointDefaults(ChatFormat.of(lm), config.to_diff_dict() if config else {})

    def stock_decoding(self, settings: RequestSettings, checkpoint: CheckpointDefaults) -> Decoding:
        """transformers applies the checkpoint's defaults itself, unless a task replaces some."""
        asked = settings.asked
        unaided = defaults_in_force(checkpoint, sampled=asked.do_sample) | asked.extras
        is_enough = effective(unaided) == effective(settings.decoding.extras)
        return asked if is_enough else settings.decoding

    def stock_lost_markers(
        self, lm: Any, end_marker: str | None, *, shows_images: bool
    ) -> list[str]:
        if isinstance(lm.think_end_token, int) and not shows_images:
            return []  # the harness cuts at that token before it decodes
        return list(Detokenizer(lm.tokenizer, end_marker).special_markers.values())


class HfBackend(TransformersBackend):
    """`hf` and `hf-multimodal` themselves, whose network tellback can run directly."""

    def check_arguments(self, spec: "ModelSpec") -> None:
        super().check_arguments(spec)
        spec.checkpoint.check_quantizing()
        spec.checkpoint.check_weights()

    def accounts_for_weights(self) -> bool:
        return True

    def why_no_native_video(self, spec: "ModelSpec") -> str | None:
        return self._why_processor_takes_no_video(spec)


class NetworkBackend(HfBackend):
    """A bare torch model in memory, which tellback wraps in a model of the harness."""

    def takes_images(self, spec: "ModelSpec") -> bool:
        return hasattr(getattr(spec.backend, "config", None), "vision_config")

    def checkpoint_defaults(self, spec: "ModelSpec") -> CheckpointDefaults:
        return spec.checkpoint.defaults()


class VllmBackend(LocalBackend):
    def check_arguments(self, spec: "ModelSpec") -> None:
        super().check_arguments(spec)
        spec.checkpoint.check_quantizing(on_vllm=True)
        spec.checkpoint.check_weights(on_vllm=True)

    def accounts_for_weights(self) -> bool:
        return True

    def _known_arguments(self, spec: "ModelSpec", usual: set[str]) -> set[str]:
        """Returns the argument names that vLLM accepts, and raises if the spec has another."""
        import vllm

        known = usual - HF_ARGUMENTS | parameters_of(vllm.LLM) | parameters_of(vllm.EngineArgs)
        for name in spec.args.keys() - known - {"device", "swap_space"}:
            nearest = "".join(f" Did you mean '{n}'?" for n in get_close_matches(name, known, n=1))
            raise InputError(f"vLLM takes no '{name}' in {spec.flag}.{nearest}")
        return known

    def _has_dtype(self, spec: "ModelSpec", name: str) -> bool:
        return name in (*_DTYPES, "half", "float")

    def check_decoding(self, decoding: Decoding) -> None:
        vllm_sampling_arguments(decoding)

    def why_no_native_video(self, spec: "ModelSpec") -> str | None:
        if getattr(spec.backend, "data_parallel_size", 1) != 1:
            return super().why_no_native_video(spec)
        if reason := self._why_processor_takes_no_video(spec):
            return reason
        family = type(self.checkpoint_defaults(spec).chat.processor).__name__
        return "vLLM takes only images for this family" if family == "SmolVLMProcessor" else None

    def gpus_of_processes(
        self, spec: "ModelSpec", visible: Callable[[], list[str]]
    ) -> Sequence[list[str] | None]:
        """One process for each engine. None leaves the choice of its GPUs to vLLM."""
        if spec.in_memory:
            return []
        sizes = Parallelism.of(spec)
        engines, each = sizes.data_parallel_size, sizes.gpus_of_an_engine
        if not (gpus := visible()) or spec.args.get("distributed_executor_backend") == "ray":
            return [None] * engines
        usable = gpus[int(str(spec.device).partition(":")[2] or 0) :]
        if len(usable) < engines * each:
            raise InputError(
                f"{spec.name} needs {engines * each} GPUs ({engines} engine(s) of {each} each), "
                f"and this process has {len(usable)}. Lower data_parallel_size or "
                f"tensor_parallel_size in {spec.flag}, or start fewer ranks."
            )
        return list(chunked(usable, each))[:engines]

    def gpu_shares(self, spec: "ModelSpec", visible: Callable[[], list[str]]) -> dict[str, float]:
        if spec.in_memory or spec.args.get("distributed_executor_backend") == "ray":
            return dict.fromkeys([*visible(), _RAY_CLUSTER], 1.0)
        share = float(spec.args.get("gpu_memory_utilization") or 1)
        assigned = self.gpus_of_processes(spec, visible)
        return {gpu: share for gpus in assigned for gpu in gpus or []}

    def context_length(self, lm: Any) -> int:
        # With -1, vLLM chooses a length that fits. The harness would keep the -1 as its limit.
        if lm.max_length == -1:
            lm._max_length = None  # so that it asks the engine
        return super().context_length(lm)

    def gpus_of_actor(self, spec: "ModelSpec", nodes: Sequence[int], actors: int) -> int:
        return self._gpus_of_a_copy(spec, nodes, actors)  # vLLM ignores --device cpu

    def groups_in_a_share(self, spec: "ModelSpec") -> int:
        return _VLLM_SHARE

    def defaults_of(self, lm: Any) -> CheckpointDefaults:
        generation = lm.model.model_config.try_get_generation_config()
        return CheckpointDefaults(ChatFormat.of(lm), generation)

    def stock_decoding(self, settings: RequestSettings, checkpoint: CheckpointDefaults) -> Decoding:
        """vLLM applies no defaults itself, and lacks the names of some that do nothing."""
        return settings.asked.but(**effective(settings.decoding.extras))


def vllm_sampling_arguments(decoding: Decoding) -> dict[str, Any]:
    from vllm import SamplingParams

    extras = {_RENAMED_IN_VLLM.get(name, name): v for name, v in effective(decoding.extras).items()}
    for name in extras.keys() - inspect.signature(SamplingParams).parameters.keys():
        off = (
            f", or set {name}={_SWITCHED_OFF[name]} in the generation settings"
            if name in _SWITCHED_OFF
            else ""
        )
        raise InputError(
            f"vLLM has no generation setting '{name}', which this checkpoint or command sets. Use "
            f"the hf back ends{off}."
        )
    stop = list(always_iterable(decoding.until))
    limits = {"max_tokens": decoding.max_gen_toks, "stop": stop, "detokenize": bool(stop)}
    return {"temperature": decoding.temperature} | limits | extras
