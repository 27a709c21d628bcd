"""The harness's Hugging Face models, with the faults that would change a score put right."""

from contextlib import nullcontext
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from lm_eval.models.hf_vlms import HFMultimodalLM
from lm_eval.models.huggingface import HFLM

from tellback.models.adapters import adapter_folder, with_adapter
from tellback.models.apart import apart_from_any_trainer
from tellback.models.pretrained import load_holder
from tellback.models.spec import ModelSpec
from tellback.utils.errors import InputError, first_few

_MOST_MISSING = 0.1  # of a checkpoint's tensors; some lack a head that they never use


def load_hugging_face(spec: ModelSpec, args: dict[str, Any], *, sees: bool) -> Any:
    device = spec.device or ("cuda" if torch.cuda.is_available() else "cpu")
    if spec.in_memory:
        args["pretrained"], device = spec.backend, str(spec.backend.device)
    else:
        args |= {"pretrained": spec.sources.weights, "revision": spec.sources.revision or "main"}
        if args.get("device_map"):  # which the harness would otherwise discard
            args["parallelize"] = True
    # "auto" starts high and halves until a batch fits.
    largest = args.pop("max_batch_size", 8 if device == "cpu" else 64)
    size = int(named) if (named := str(spec.batch_size)).isdigit() else largest
    args |= {"batch_size": size, "device": device, "adapter": adapter_folder(spec)}
    names = ("min_pixels", "max_pixels") if sees else ("add_bos_token",)
    settings = {name: args[name] for name in names if args.get(name) is not None}
    holder = load_holder(spec, sees=sees, settings=settings | dict(spec.processor_args))
    with nullcontext() if "tp_plan" in args else apart_from_any_trainer():
        return (RepairedMultimodalLM if sees else RepairedHFLM)(holder=holder, **args)


class RepairedHFLM(HFLM):
    def __init__(
        self, pretrained: Any, holder: Any, adapter: Path | None, **arguments: Any
    ) -> None:
        self._holder, self._adapter = holder, adapter
        self._own_head = None if isinstance(pretrained, str) else _head_weight(pretrained)
        super().__init__(pretrained, **arguments)
        # The harness ties the output head to the embeddings even where the checkpoint has its own.
        if self._own_head is not None and not self._own_head.is_meta:
            self.model.get_output_embeddings().weight = self._own_head

    def _create_tokenizer(self, *_: Any, **__: Any) -> None:
        self.tokenizer = self._holder

    def _create_model(self, *args: Any, **kwargs: Any) -> None:
        kind = self.AUTO_MODEL_CLASS  # type: ignore[has-type]
        self.AUTO_MODEL_CLASS = SimpleNamespace(from_pretrained=partial(_load_whole, kind))
        super()._create_model(*args, **kwargs)
        self.AUTO_MODEL_CLASS = kind
        if self._adapter is not None:
            self._model: Any = with_adapter(self._model, self._adapter, len(self.tokenizer))
        self._own_head = _head_weight(self._model)

    def _get_accelerate_args(self, **settings: Any) -> dict[str, Any]:
        placed: dict[str, Any] = super()._get_accelerate_args(**settings)
        return placed | {"max_memory": placed["max_memory"] or None}  # it is empty without a GPU


class RepairedMultimodalLM(RepairedHFLM, HFMultimodalLM):
    def _create_tokenizer(self, *_: Any, **__: Any) -> None:
        self.processor, self.tokenizer = self._holder, self._holder.tokenizer


def _load_whole(kind: Any, name: str, **settings: Any) -> Any:
    """transformers fills in missing weights at random, and only logs it."""
    network, found = kind.from_pretrained(name, output_loading_info=True, **settings)
    if len(missing := sorted(found["missing_keys"])) > _MOST_MISSING * len(network.state_dict()):
        raise InputError(
            f"{name} lacks {len(missing)} of the model's weights ({first_few(missing, 2)}), so it "
            "would answer at random. Check that it was saved whole, and without a wrapper's prefix."
        )
    return network


def _head_weight(model: Any) -> Any:
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    weight = getattr(head, "weight", None)
    return weight if hasattr(weight, "is_meta") else None
