"""The harness's Hugging Face models, with the faults that would change a score put right."""

from collections.abc import Mapping
from typing import Any

import transformers
from lm_eval.models.hf_vlms import HFMultimodalLM
from lm_eval.models.huggingface import HFLM

from tellback.utils.errors import InputError, unknown


class RepairedHFLM(HFLM):
    def __init__(self, pretrained: Any, **arguments: Any) -> None:
        self._own_head = None if isinstance(pretrained, str) else _head_weight(pretrained)
        super().__init__(pretrained, **arguments)
        # The harness ties the output head to the embeddings even where the checkpoint has its own.
        if self._own_head is not None and not self._own_head.is_meta:
            self.model.get_output_embeddings().weight = self._own_head

    def _create_model(self, *args: Any, **kwargs: Any) -> None:
        super()._create_model(*args, **kwargs)
        self._own_head = _head_weight(self._model)
        if getattr(self._model, "generation_config", None) is not None:
            self._model.generation_config.max_new_tokens = None  # it would override max_gen_toks

    def _model_generate(self, context: Any, max_length: int, stop: Any, **settings: Any) -> Any:
        if self.backend == "seq2seq":  # the limit covers the decoder alone, and its start token
            max_length = max_length - context.shape[1] + 1
        return super()._model_generate(context, max_length, stop, **settings)


class RepairedMultimodalLM(RepairedHFLM, HFMultimodalLM):
    def __init__(
        self,
        pretrained: Any,
        processor: Any = None,
        processor_args: Mapping[str, Any] | None = None,
        **arguments: Any,
    ) -> None:
        self._given_processor, self._processor_args = processor, dict(processor_args or {})
        super().__init__(pretrained, **arguments)

    def _create_tokenizer(self, pretrained: Any, tokenizer: Any, **arguments: Any) -> None:
        given = self._given_processor or tokenizer
        if given is None or isinstance(given, str):
            name = pretrained if isinstance(pretrained, str) else pretrained.name_or_path
            given = load_processor(given or name, self.pixels | self._processor_args, arguments)
        self.processor, self.tokenizer = given, given.tokenizer

    def tok_batch_multimodal_encode(
        self, strings: list[str], images: Any, left_truncate_len: int | None = None, **kwargs: Any
    ) -> Any:
        encoded = super().tok_batch_multimodal_encode(strings, images, **kwargs)
        length = encoded["input_ids"].shape[1]
        if left_truncate_len is not None and length > left_truncate_len:
            raise InputError(
                f"With its images a prompt has {length} tokens, and the model has room for "
                f"{left_truncate_len}. Use fewer pixels (--processor_args), frames or max_gen_toks."
            )
        return encoded


def _head_weight(model: Any) -> Any:
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    weight = getattr(head, "weight", None)
    return weight if hasattr(weight, "is_meta") else None


def load_processor(name: str, settings: Mapping[str, Any], model_args: Mapping[str, Any]) -> Any:
    passed_on = {k: model_args[k] for k in ("revision", "trust_remote_code") if k in model_args}
    return transformers.AutoProcessor.from_pretrained(name, **passed_on, **settings)


def check_processor_args(name: str, settings: Mapping[str, Any], args: Mapping[str, Any]) -> None:
    """A processor accepts any argument and ignores those that it does not know."""
    processor = load_processor(name, {}, args)
    known = set()
    for part in (processor, getattr(processor, "image_processor", None)):
        known |= {key for key in getattr(part, "__dict__", {}) if not key.startswith("_")}
        known |= set(getattr(getattr(part, "valid_kwargs", None), "__annotations__", {}))
    for key in settings.keys() - known:
        raise unknown("name in --processor_args:", key, known)
