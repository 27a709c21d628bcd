"""Loads the harness's Hugging Face models, with workarounds for the harness's bugs."""

from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any

import torch
import transformers
from lm_eval.models.hf_vlms import HFMultimodalLM
from lm_eval.models.huggingface import HFLM

from tellback.models.checkpoint import layout
from tellback.models.checkpoint.places import ADAPTER_CONFIG, Place
from tellback.models.checkpoint.pretrained import CheckpointFiles
from tellback.models.checkpoint.quantization import BITSANDBYTES_FLAGS
from tellback.models.checkpoint.trainer_isolation import isolate_from_trainer
from tellback.models.spec import ModelSpec


def load_hugging_face(spec: ModelSpec, args: dict[str, Any]) -> Any:
    """Loads a checkpoint, or wraps a torch model, as a harness model with these arguments."""
    checkpoint = CheckpointFiles(spec)
    is_vlm = checkpoint.is_vlm
    device = spec.device or ("cuda" if torch.cuda.is_available() else "cpu")
    if spec.in_memory:
        args["pretrained"], device = spec.backend, str(spec.backend.device)
    elif args.get("device_map"):  # which the harness would otherwise discard
        args["parallelize"] = True
    # "auto" starts high and halves until a batch fits.
    largest = args.pop("max_batch_size", 8 if device == "cpu" else 64)
    size = int(requested) if (requested := str(spec.batch_size)).isdigit() else largest
    args |= {"batch_size": size, "device": device}
    names = ("min_pixels", "max_pixels") if is_vlm else ("add_bos_token",)
    settings = {name: args[name] for name in names if args.get(name) is not None}
    processor = checkpoint.load_processor(settings | dict(spec.processor_args))
    with (
        nullcontext() if "tp_plan" in args else isolate_from_trainer(),
        TemporaryDirectory() as scratch,
    ):
        load = None
        if not spec.in_memory:
            weights = _isolate_weights(spec, Path(scratch))
            args |= {"pretrained": weights.name, "revision": "main"} | weights.arguments
            load = partial(_load_network, spec, Path(scratch))
        return (RepairedMultimodalLM if is_vlm else RepairedHFLM)(
            processor=processor, load=load, **args
        )


def _isolate_weights(spec: ModelSpec, scratch: Path) -> Place:
    """Returns a folder or repository with only the weights to load, linked in `scratch` if needed.
    transformers would otherwise act on an adapter's config or on other weights beside them."""
    weights = spec.sources.weights
    preferred = layout.list_model_files(weights, dict(spec.args, ignore_weights=None))
    if ADAPTER_CONFIG not in weights.files and set(preferred) <= set(spec.sources.weight_files):
        return weights
    settings = weights.match_files(*layout.MODEL_SETTINGS, "*.py")
    weights.link([*spec.sources.weight_files, *settings], scratch)
    return Place.from_folder(scratch)


def _load_network(spec: ModelSpec, scratch: Path, loader: Any, name: str, **settings: Any) -> Any:
    """Calls `loader.from_pretrained`, checks for missing weights, and applies any adapter."""
    checkpoint = CheckpointFiles(spec)
    adapter = checkpoint.check_weights(downloads=True)
    # The harness passes these on, but transformers 5 no longer takes them.
    names = [
        name
        for name in settings
        if name in BITSANDBYTES_FLAGS or name.startswith(("bnb_", "llm_int8"))
    ]
    quantizing = {name: settings.pop(name) for name in names}
    if any(quantizing.get(name) for name in BITSANDBYTES_FLAGS):
        settings["quantization_config"] = transformers.BitsAndBytesConfig(**quantizing)
    # By default transformers downloads kernels for a GPU, which fails without a network.
    settings.setdefault("use_kernels", False)
    network, loading_info = loader.from_pretrained(name, output_loading_info=True, **settings)
    checkpoint.check_missing(loading_info["missing_keys"])
    # Nothing was seen to read these. If anything does after all, the run stops.
    for missing in loading_info["missing_keys"]:
        if (tensor := network.get_parameter_or_buffer(missing)).is_floating_point():
            tensor.data.fill_(torch.nan)
    return adapter.apply(network, scratch) if adapter else network


class RepairedHFLM(HFLM):
    """An `HFLM` that takes a ready processor, and a function that loads its network."""

    def __init__(
        self, pretrained: Any, processor: Any, load: Callable[..., Any] | None, **arguments: Any
    ) -> None:
        """Builds the `HFLM` without tying weights, and replaces a pad token with no embedding."""
        self._processor, self._load = processor, load
        with ExitStack() as self._construction:
            if not isinstance(pretrained, str):
                self._disable_weight_tying(pretrained)
            super().__init__(pretrained, **arguments)
        self._load = None
        # Training may add a token for padding alone, which then has no embedding.
        rows = getattr(self.model.get_input_embeddings(), "num_embeddings", float("inf"))
        if (self.tokenizer.pad_token_id or 0) >= rows:
            self.tokenizer.pad_token = self.tokenizer.eos_token

    def _disable_weight_tying(self, model: Any) -> None:
        """Disables `tie_weights` during construction. The harness would tie the output head to the
        embeddings even where the checkpoint has its own head."""
        vars(model)["tie_weights"] = lambda: None
        self._construction.callback(vars(model).pop, "tie_weights")

    def _create_tokenizer(self, *_: Any, **__: Any) -> None:
        """Uses the tokenizer that was passed in, instead of loading one."""
        self.tokenizer = self._processor

    def _create_model(self, *args: Any, **kwargs: Any) -> None:
        """Runs the harness's model loading with `load` in place of `from_pretrained`."""
        assert self._load
        loader = self.AUTO_MODEL_CLASS  # type: ignore[has-type]
        self.AUTO_MODEL_CLASS = SimpleNamespace(from_pretrained=partial(self._load, loader))
        super()._create_model(*args, **kwargs)
        self.AUTO_MODEL_CLASS = loader
        self._disable_weight_tying(self._model)

    def _get_accelerate_args(self, **settings: Any) -> dict[str, Any]:
        """Returns the harness's device placement, with None for an empty `max_memory`."""
        placement: dict[str, Any] = super()._get_accelerate_args(**settings)
        # Without a GPU the harness gives an empty max_memory.
        return placement | {"max_memory": placement["max_memory"] or None}


class RepairedMultimodalLM(RepairedHFLM, HFMultimodalLM):
    def _create_tokenizer(self, *_: Any, **__: Any) -> None:
        """Uses the processor that was passed in and its tokenizer, instead of loading them."""
        self.processor, self.tokenizer = self._processor, self._processor.tokenizer
