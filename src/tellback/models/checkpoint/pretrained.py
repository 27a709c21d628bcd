"""A local model's files: checked, and read as far as that is possible without loading it."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import torch
import transformers
from cachetools import LRUCache, cached
from PIL import Image

from tellback.models.checkpoint import layout, quantization, weights
from tellback.models.checkpoint.chat_format import ChatFormat, CheckpointDefaults
from tellback.models.checkpoint.places import CONFIG, Place
from tellback.models.checkpoint.processors import (
    assembled,
    check_own_code,
    check_processor_args,
    fingerprint,
    first_line,
    load_processor,
)
from tellback.models.checkpoint.sources import CheckpointChangedError, File
from tellback.models.checkpoint.trainer_isolation import deepspeed_hidden
from tellback.models.model_class import is_multimodal
from tellback.models.record import LoadedFrom
from tellback.models.spec import ModelSpec
from tellback.utils.errors import InputError, TellbackError, first_few, unknown
from tellback.utils.files import digest
from tellback.utils.secrets import revealed

if TYPE_CHECKING:
    from tellback.models.checkpoint.adapters import Adapter


@dataclass(frozen=True)
class CheckpointFiles:
    spec: ModelSpec

    @cached_property
    def sees(self) -> bool:
        return is_multimodal(self.spec)

    def check(self) -> None:
        """Raises if it is no model, or if its device, processor or chat template is wrong."""
        _check_device(self.spec.device)
        spec, sources = self.spec, self.spec.sources
        if CONFIG not in sources.weights.files and not sources.weight_files:
            raise layout.holds_no_model(sources.weights, f"pretrained={sources.weights}")
        self.config()
        spec.finder.check_named_places()
        chat = self.defaults().chat
        check_processor_args(chat.processor, spec.processor_args)
        if spec.chat_template:
            chat.check_template(spec.name)

    def check_weights(self, *, on_vllm: bool = False, downloads: bool = False) -> "Adapter | None":
        """Accounts for every weight. The weights of a model on the hub wait until it loads,
        unless they have been downloaded."""
        spec, sources = self.spec, self.spec.sources
        if not sources.weight_files and not (on_vllm and sources.weights.commit):
            raise layout.holds_no_model(sources.weights, f"pretrained={sources.weights}")
        spec.finder.check_is_complete(sources.adapter)
        weights.check_files(sources, spec.flag)
        with deepspeed_hidden():
            return self._check_tensors(on_vllm=on_vllm, downloads=downloads)

    def _check_tensors(self, *, on_vllm: bool, downloads: bool) -> "Adapter | None":
        spec, sources = self.spec, self.spec.sources
        are_here = all(map(sources.weights.has_on_disk, sources.weight_files))
        skeleton = self._skeleton(on_vllm=on_vllm)
        if skeleton and sources.weight_files and (are_here or downloads):
            weights.check_tensors(sources, self._architecture(), skeleton, spec.args)
            if not on_vllm:
                quantization.check_skip_list(sources, self.config(), skeleton)
            if on_vllm and weights.has_untied_head(sources, skeleton):
                raise InputError(
                    f"{sources.weights} has an lm_head of its own, which vLLM would ignore because "
                    f"{CONFIG} ties it to the embeddings. Set tie_word_embeddings to false there."
                )
        adapter, base_rows = self._adapter(skeleton), _rows_of(skeleton)
        if adapter and skeleton:
            adapter.check(skeleton)
        if adapter and on_vllm:
            adapter.check_for_vllm(spec.args)
        if skeleton:
            self._check_vocabulary(base_rows, _rows_of(skeleton))
        return adapter

    def check_missing(self, names: Collection[str]) -> None:
        quantization.check_missing_scales(self.spec.sources.weights, self.config(), names)
        weights.check_missing(self.spec.sources.weights, names, self._architecture())

    def check_unchanged(self) -> None:
        """A trainer may rewrite a checkpoint while it waits its turn, or while it loads."""
        try:
            is_same = self.spec.finder.sources().revisions() == self.spec.revisions
        except TellbackError as error:
            raise CheckpointChangedError(
                f"{self.spec.name} has changed since the run began. {error}"
            ) from None
        if not is_same:
            raise CheckpointChangedError(
                f"{self.spec.name} has changed since the run began, so its replies would be filed "
                "under other weights. Run the same command again once it is no longer written to."
            )

    def check_images(self, listed: Mapping[tuple[int, int], list[str]]) -> None:
        """Takes the names of images by their size, and names those that the processor rejects."""
        from lm_eval.models.utils import resize_image

        sizes = [self.spec.args.get(f"image_{name}") for name in ("width", "height", "max_side")]
        if not listed:
            return
        processor, problems = self.processor(self.spec.processor_args), dict[str, str]()
        for (width, height), names in listed.items():
            try:
                processor.image_processor([resize_image(Image.new("RGB", (width, height)), *sizes)])
            except Exception as error:
                problems |= {f"{name} ({width}×{height})": first_line(error) for name in names}
        for problem in problems.values():
            raise InputError(
                f"The processor of {self.spec.name} rejects {len(problems)} image(s): "
                f"{first_few(problems)}. It says: {problem.rstrip('.')}. Pad or replace them."
            )

    def check_quantizing(self, *, on_vllm: bool = False) -> None:
        """Raises if a package that the checkpoint's quantisation needs is missing."""
        check = quantization.check_for_vllm if on_vllm else quantization.check_for_transformers
        check(self.spec.name, self.config(), self.spec.args, self.spec.flag)

    def processor(self, settings: Mapping[str, Any]) -> Any:
        """The processor of a model that sees, or else its tokenizer."""
        return self._processor(settings)[0]

    def chat_format_at(self, place: Place) -> ChatFormat:
        """What transformers alone would load from that place."""
        settings = place.arguments | self._given("trust_remote_code", "gguf_file")
        return ChatFormat(load_processor(place.name, sees=self.sees, settings=settings))

    def _processor(self, settings: Mapping[str, Any]) -> tuple[Any, File | None]:
        spec = self.spec
        trusted = self._given("trust_remote_code", "gguf_file") | dict(settings)
        if not spec.in_memory:
            return assembled(spec.sources, sees=self.sees, settings=trusted, flag=spec.flag)
        name = spec.args.get("processor") or spec.args.get("tokenizer")
        if isinstance(name := name or spec.backend.name_or_path, str):
            access = self._given("token", "cache_dir")
            return load_processor(name, sees=self.sees, settings=access | trusted), None
        if settings:
            raise InputError(
                f"A processor in memory is used as it is, so {first_few(settings)} would have no "
                "effect. Set that on the processor itself."
            )
        return name, None

    @cached(LRUCache(2), key=lambda self: (self.spec.identity, self.spec.name, self.sees))
    def defaults(self) -> CheckpointDefaults:
        spec = self.spec
        if spec.in_memory:
            processor, template_file = self._processor({})
        else:
            processor, index = self._shared_processor()
            template_file = None if index is None else spec.sources.templates[index]
        if spec.in_memory:
            config = getattr(spec.backend, "generation_config", None)
        elif "generation_config.json" in (place := spec.sources.weights).files:
            config = transformers.GenerationConfig.from_pretrained(place.name, **place.arguments)
        else:
            config = transformers.GenerationConfig.from_model_config(self.config())
        generation = config.to_diff_dict() if config else {}
        return CheckpointDefaults(ChatFormat(processor), generation, template_file)

    def _processor_key(self) -> object:
        given = digest(self._given("trust_remote_code", "gguf_file"))
        return self.spec.sources.processor_revision(), self.sees, given

    @cached(LRUCache(4), key=_processor_key)
    def _shared_processor(self) -> tuple[Any, int | None]:
        """Loads the processor once for all checkpoints that have the same files for it. Also
        returns the position of its chat template's file in `sources.templates`."""
        processor, file = self._processor({})
        return processor, self.spec.sources.templates.index(file) if file else None

    @cached(LRUCache(64), key=_processor_key)
    def processor_fingerprint(self) -> str:
        """Digests what the tokenizer and the processor do, apart from the chat template."""
        return fingerprint(self.defaults().chat) or digest(self._processor_key())

    def loaded_from(self) -> LoadedFrom:
        sources, defaults = self.spec.sources, self.defaults()
        template = defaults.chat.template if self.spec.chat_template else None
        adapter = sources.adapter
        return LoadedFrom(
            weights=str(sources.weights),
            adapter=[str(File(adapter, name)) for name in sources.adapter_files if adapter],
            overridden=self._overridden(),
            is_base_model=self._is_base_model(),
            processor=str(sources.processor) if self.sees else None,
            tokenizer=str(sources.tokenizer),
            chat_template=str(defaults.template_file or sources.tokenizer) if template else None,
            chat_template_digest=digest(template) if template else None,
        )

    def _is_base_model(self) -> bool:
        """Whether it has an adapter that changes nothing."""
        sources, adapter = self.spec.sources, self._adapter(None)
        base = (File(sources.weights, name) for name in sources.weight_files)
        return adapter is not None and adapter.changes_nothing(base)

    def _adapter(self, skeleton: Any | None) -> "Adapter | None":
        if (place := self.spec.sources.adapter) is None:
            return None
        from tellback.models.checkpoint.adapters import Adapter  # PEFT takes a second to import

        return Adapter(place, self.spec.sources.adapter_files, skeleton)

    def _skeleton(self, *, on_vllm: bool) -> Any | None:
        """None where transformers cannot tell which weights the model has."""
        architecture = self._architecture()
        if self.spec.args.get("gguf_file") or (on_vllm and architecture.has_own_code):
            return None
        try:
            return architecture.skeleton()
        except Exception as error:
            if on_vllm:  # which has models of its own
                return None
            check_own_code(error, self.spec.sources.weights, self.spec.flag)
            raise InputError(
                f"transformers cannot run {self.spec.sources.weights} as a "
                f"{'vision' if self.sees else 'text'} model ({first_line(error)[:300]}). "
                f"{self._suggest_back_end(architecture)}"
            ) from None

    def _suggest_back_end(self, architecture: weights.Architecture) -> str:
        flag, config = f"--{self.spec.role}", architecture.config
        if not self.sees and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            return f"It is a vision model, so add {flag} hf-multimodal."
        if architecture.has_own_code:
            return (
                f"Its own code does not offer that interface. Use {flag} "
                f"{'vllm-vlm' if self.sees else 'vllm'} if vLLM supports the model, or serve it "
                f"and use {flag} local-chat-completions."
            )
        return f"Check {flag} and {self.spec.flag}."

    def _architecture(self) -> weights.Architecture:
        chat, trusts = self.defaults().chat, bool(self.spec.args.get("trust_remote_code"))
        sample = partial(chat.encoded_sample, Image.new("RGB", (64, 64)) if self.sees else None)
        return weights.Architecture(self.config(), self.sees, trusts, sample)

    def _check_vocabulary(self, base_rows: int, rows: int) -> None:
        """Training that adds tokens must save both the tokenizer and the embeddings."""
        chat, name = self.defaults().chat, self.spec.name
        tokenizer = chat.tokenizer
        if rows > base_rows >= len(tokenizer):
            raise InputError(
                f"{name} has embeddings for {rows} tokens, but its tokenizer, from "
                f"{self.spec.sources.tokenizer}, lacks those that training added. Save the "
                "tokenizer with the checkpoint."
            )
        tokens = tokenizer.encode(chat.sample({})) if self.spec.chat_template else []
        if self.spec.sources.adapter:
            # Padding needs no embedding, and Gemma's text models have none for their image token.
            added = tokenizer.get_added_vocab().items()
            tokens += [
                n for text, n in added if n != tokenizer.pad_token_id and "image" not in text
            ]
        for token in (token for token in tokens if token >= rows):
            raise InputError(
                f"The tokenizer of {name} has the token {tokenizer.decode([token])}, for which the "
                "model has no embedding. Save the embeddings with the checkpoint, as PEFT does "
                "with save_embedding_layers=True, or name the right tokenizer with processor=NAME."
            )

    def _overridden(self) -> list[str]:
        """The checkpoint's own parts that differ from those which its arguments name."""
        finder = self.spec.finder
        unnamed = {k: v for k, v in finder.args.items() if k not in ("processor", "tokenizer")}
        if len(unnamed) == len(finder.args):
            return []
        own, trusted = replace(finder, args=unnamed).sources(), self._given("trust_remote_code")
        try:
            processor, _ = assembled(own, sees=self.sees, settings=trusted, flag=finder.flag)
        except InputError:  # it has none
            return []
        return ChatFormat(processor).differences(self.defaults().chat)

    def config(self) -> Any:
        place = self.spec.sources.weights
        settings = place.arguments | self._given("trust_remote_code", "gguf_file")
        try:
            return transformers.AutoConfig.from_pretrained(place.name, **settings)
        except TellbackError:
            raise
        except Exception as error:
            check_own_code(error, place, self.spec.flag)
            raise InputError(
                f"pretrained={place} in {self.spec.flag} is not a model: {first_line(error)}"
            ) from None

    def _given(self, *names: str) -> dict[str, Any]:
        given = {name: self.spec.args[name] for name in names if name in self.spec.args}
        # Left out, it would make transformers ask on the terminal.
        return {"trust_remote_code": False} | dict(revealed(given))


def _rows_of(network: Any | None) -> int:
    return int(network.get_input_embeddings().weight.shape[0]) if network else 0


def _check_device(device: str | None) -> None:
    """The harness would take an unknown device for "any", and run somewhere else."""
    device_type, _, index = str(device or "cpu").partition(":")
    module: Any = getattr(torch, device_type, None)
    if not hasattr(module, "device_count") or not (index or "0").isdigit():
        raise unknown("device", device, ["cpu", "cuda", "cuda:0", "mps"])
    if int(index or 0) >= module.device_count():
        raise InputError(f"There is no device {device} here. Choose another with --device.")
