"""A checkpoint's processor, configuration and generation defaults, read without its weights."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
import transformers
from cachetools import LRUCache, cached

from tellback.models.checkpoint.chat_format import ChatFormat, CheckpointDefaults
from tellback.utils.errors import InputError, TellbackError, first_few, unknown
from tellback.utils.secrets import revealed

if TYPE_CHECKING:
    from tellback.models.spec import ModelSpec

_CHOOSE_FRAMES = {"fps", "num_frames", "min_frames", "max_frames", "do_sample_frames"}


@dataclass(frozen=True)
class CheckpointFiles:
    spec: "ModelSpec"

    def check(self, *, sees: bool) -> None:
        """Raises if it is no model, or if the device or a processor argument is wrong."""
        _check_device(self.spec.device)
        self._config()
        _check_processor_args(self.defaults(sees=sees).chat.processor, self.spec.processor_args)

    @staticmethod
    def is_torch_dtype(name: str) -> bool:
        return isinstance(getattr(torch, name, None), torch.dtype)

    def processor(self, *, sees: bool, settings: Mapping[str, Any]) -> Any:
        """The processor of a model that sees, or else its tokenizer."""
        spec = self.spec
        if spec.in_memory:
            name = spec.args.get("processor") or spec.args.get("tokenizer")
            if not isinstance(name := name or spec.backend.name_or_path, str):
                if settings:
                    raise InputError(
                        f"A processor in memory is used as it is, so {first_few(settings)} would "
                        "have no effect. Set that on the processor itself."
                    )
                return name
            access = self._hub_settings(of_weights=False)
        else:
            name = spec.sources.processor or spec.sources.weights
            access = self._hub_settings(of_weights=spec.sources.processor is None)
        loader = transformers.AutoProcessor if sees else transformers.AutoTokenizer
        try:
            processor = loader.from_pretrained(name, **access, **settings)
            if sees and not ChatFormat(processor).sees:
                raise ValueError("it has only a tokenizer")
        except Exception as error:
            raise InputError(
                f"Could not load a {'processor' if sees else 'tokenizer'} from {name} "
                f"({_first_line(error)}). Name one with processor=NAME in --{spec.role}_args."
            ) from None
        return processor

    @cached(LRUCache(2), key=lambda self, sees: (self.spec.identity, sees))
    def defaults(self, *, sees: bool) -> CheckpointDefaults:
        spec, chat = self.spec, ChatFormat(self.processor(sees=sees, settings={}))
        if spec.in_memory:
            config = getattr(spec.backend, "generation_config", None)
            return CheckpointDefaults(chat, config.to_diff_dict() if config else {})
        try:
            access = {k: v for k, v in self._hub_settings().items() if k != "gguf_file"}
            config = transformers.GenerationConfig.from_pretrained(spec.sources.weights, **access)
        except OSError:  # it has no such file
            config = transformers.GenerationConfig.from_model_config(self._config())
        return CheckpointDefaults(chat, config.to_diff_dict())

    def _config(self) -> Any:
        weights = self.spec.sources.weights
        try:
            return transformers.AutoConfig.from_pretrained(weights, **self._hub_settings())
        except TellbackError:
            raise
        except Exception as error:
            raise InputError(
                f"pretrained={weights} in --{self.spec.role}_args is not a model: "
                f"{_first_line(error)}"
            ) from None

    def _hub_settings(self, *, of_weights: bool = True) -> dict[str, Any]:
        """What `from_pretrained` needs to find a file of this checkpoint."""
        spec, names = self.spec, ["trust_remote_code", "token", "cache_dir"]
        names += ["subfolder", "gguf_file"] if of_weights else []
        settings = {"trust_remote_code": False} | {k: spec.args[k] for k in names if k in spec.args}
        revision = spec.sources.revision if of_weights and not spec.in_memory else None
        return dict(revealed(settings)) | ({"revision": revision} if revision else {})


def _check_device(device: str | None) -> None:
    """The harness would take an unknown device for "any", and run somewhere else."""
    device_type, _, index = str(device or "cpu").partition(":")
    module: Any = getattr(torch, device_type, None)
    if not hasattr(module, "device_count") or not (index or "0").isdigit():
        raise unknown("device", device, ["cpu", "cuda", "cuda:0", "mps"])
    if int(index or 0) >= module.device_count():
        raise InputError(f"There is no device {device} here. Choose another with --device.")


def _check_processor_args(processor: Any, settings: Mapping[str, Any]) -> None:
    """A processor accepts any argument and ignores those that it does not know."""
    known = set()
    for name in settings.keys() & _CHOOSE_FRAMES:
        raise InputError(
            f"tellback chooses a clip's frames itself, so {name} in --processor_args would have no "
            "effect. Use the options frames and fps, as in --option frames=32."
        )
    parts = (getattr(processor, f"{kind}_processor", None) for kind in ("image", "video"))
    for part in (processor, *parts):
        known |= {key for key in getattr(part, "__dict__", {}) if not key.startswith("_")}
        known |= set(getattr(getattr(part, "valid_kwargs", None), "__annotations__", {}))
    for key in settings.keys() - known:
        raise unknown("name in --processor_args:", key, known)


def _first_line(error: Exception) -> str:
    return str(error).strip().split("\n")[0]
