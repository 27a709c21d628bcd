"""Validates and reads a local model's files, as far as possible without loading its weights."""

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
from tellback.models.checkpoint.places import CONFIG, File, Place
from tellback.models.checkpoint.processors import (
    assemble_processor,
    check_processor_args,
    check_remote_code,
    fingerprint_chat_format,
    get_first_line,
    load_processor,
)
from tellback.models.checkpoint.sources import CheckpointChangedError
from tellback.models.checkpoint.trainer_isolation import hide_deepspeed
from tellback.models.model_class import is_multimodal
from tellback.models.record import LoadedFrom
from tellback.models.spec import ModelSpec
from tellback.utils.errors import InputError, TellbackError, join_few, unknown_name_error
from tellback.utils.files import digest
from tellback.utils.secrets import unwrap_secrets

if TYPE_CHECKING:
    from tellback.models.checkpoint.adapters import Adapter


@dataclass(frozen=True)
class CheckpointFiles:
    spec: ModelSpec

    @cached_property
    def is_vlm(self) -> bool:
        return is_multimodal(self.spec)

    def validate(self) -> None:
        """Raises if there is no model, or if the device, processor or chat template is wrong."""
        _check_device(self.spec.device)
        spec, sources = self.spec, self.spec.sources
        if CONFIG not in sources.weights.files and not sources.weight_files:
            raise layout.no_model_error(sources.weights, f"pretrained={sources.weights}")
        self.load_config()
        spec.finder.check_named_places()
        chat = self.read_defaults().chat
        check_processor_args(chat.processor, spec.processor_args)
        if spec.chat_template:
            chat.check_template(spec.name)

    def check_weights(self, *, on_vllm: bool = False, downloads: bool = False) -> "Adapter | None":
        """Raises unless every stored weight would be loaded and none is missing. Returns the
        adapter, if there is one. Weights on the hub are checked only if they are cached or
        `downloads` is set."""
        spec, sources = self.spec, self.spec.sources
        if not sources.weight_files and not (on_vllm and sources.weights.commit):
            raise layout.no_model_error(sources.weights, f"pretrained={sources.weights}")
        spec.finder.check_adapter_is_complete(sources.adapter)
        weights.check_files(sources, spec.flag)
        with hide_deepspeed():
            return self._check_tensors(on_vllm=on_vllm, downloads=downloads)

    def _check_tensors(self, *, on_vllm: bool, downloads: bool) -> "Adapter | None":
        """Checks the tensors and any adapter against the architecture. Returns the adapter."""
        spec, sources = self.spec, self.spec.sources
        is_on_disk = all(map(sources.weights.has_on_disk, sources.weight_files))
        skeleton = self._build_skeleton(on_vllm=on_vllm)
        if skeleton and sources.weight_files and (is_on_disk or downloads):
            weights.check_tensors(sources, self._describe_architecture(), skeleton, spec.args)
            if not on_vllm:
                quantization.check_skip_list(sources, self.load_config(), skeleton)
            if on_vllm and weights.has_untied_head(sources, skeleton):
                raise InputError(
                    f"{sources.weights} has an lm_head of its own, which vLLM would ignore because "
                    f"{CONFIG} ties it to the embeddings. Set tie_word_embeddings to false there."
                )
        adapter, base_rows = self._read_adapter(skeleton), _count_embeddings(skeleton)
        if adapter and skeleton:
            adapter.check_fit(skeleton)
        if adapter and on_vllm:
            adapter.check_for_vllm(spec.args)
        if skeleton:
            self._check_vocabulary(base_rows, _count_embeddings(skeleton))
        return adapter

    def check_missing(self, names: Collection[str]) -> None:
        """Raises if the model needs any of these weights, which the loader did not find."""
        quantization.check_missing_scales(self.spec.sources.weights, self.load_config(), names)
        weights.check_missing(self.spec.sources.weights, names, self._describe_architecture())

    def check_unchanged(self) -> None:
        """Raises if the files have changed since the run began, as when a trainer rewrites them."""
        try:
            is_unchanged = self.spec.finder.find_sources().revisions() == self.spec.revisions
        except TellbackError as error:
            raise CheckpointChangedError(
                f"{self.spec.name} has changed since the run began. {error}"
            ) from None
        if not is_unchanged:
            raise CheckpointChangedError(
                f"{self.spec.name} has changed since the run began, so its replies would be cached "
                "under other weights. Run the same command again once it is no longer written to."
            )

    def check_images(self, names_by_size: Mapping[tuple[int, int], list[str]]) -> None:
        """Raises if the processor rejects any of these image sizes, and names the images."""
        from lm_eval.models.utils import resize_image

        sizes = [self.spec.args.get(f"image_{name}") for name in ("width", "height", "max_side")]
        if not names_by_size:
            return
        processor, problems = self.load_processor(self.spec.processor_args), dict[str, str]()
        for (width, height), names in names_by_size.items():
            try:
                processor.image_processor([resize_image(Image.new("RGB", (width, height)), *sizes)])
            except Exception as error:
                problems |= {f"{name} ({width}×{height})": get_first_line(error) for name in names}
        if problems:
            problem = next(iter(problems.values()))
            raise InputError(
                f"The processor of {self.spec.name} rejects {len(problems)} image(s): "
                f"{join_few(problems)}. It says: {problem.rstrip('.')}. Pad or replace them."
            )

    def check_quantization(self, *, on_vllm: bool = False) -> None:
        """Raises if a package that the checkpoint's quantisation needs is missing."""
        check = quantization.check_for_vllm if on_vllm else quantization.check_for_transformers
        check(self.spec.name, self.load_config(), self.spec.args, self.spec.flag)

    def load_processor(self, settings: Mapping[str, Any]) -> Any:
        """Loads the processor of a vision model, or the tokenizer of a text model."""
        return self._load_with_template(settings)[0]

    def load_chat_format(self, place: Place) -> ChatFormat:
        """Loads the processor and chat template that transformers finds in a folder or repo."""
        settings = place.arguments | self._pick_arguments("trust_remote_code", "gguf_file")
        return ChatFormat(load_processor(place.name, is_vlm=self.is_vlm, settings=settings))

    def _load_with_template(self, settings: Mapping[str, Any]) -> tuple[Any, File | None]:
        """Loads the processor or tokenizer, and returns it with its chat template's file."""
        spec = self.spec
        trusted = self._pick_arguments("trust_remote_code", "gguf_file") | dict(settings)
        if not spec.in_memory:
            return assemble_processor(
                spec.sources, is_vlm=self.is_vlm, settings=trusted, flag=spec.flag
            )
        name = spec.args.get("processor") or spec.args.get("tokenizer")
        if isinstance(name := name or spec.backend.name_or_path, str):
            access = self._pick_arguments("token", "cache_dir")
            return load_processor(name, is_vlm=self.is_vlm, settings=access | trusted), None
        if settings:
            raise InputError(
                f"A processor in memory is used as it is, so {join_few(settings)} would have no "
                "effect. Set that on the processor itself."
            )
        return name, None

    @cached(LRUCache(2), key=lambda self: (self.spec.identity, self.spec.name, self.is_vlm))
    def read_defaults(self) -> CheckpointDefaults:
        """Returns the checkpoint's chat format and generation defaults."""
        spec = self.spec
        if spec.in_memory:
            processor, _ = self._load_with_template({})
            config = getattr(spec.backend, "generation_config", None)
            generation = config.to_diff_dict() if config else {}
            return CheckpointDefaults(ChatFormat(processor), generation)
        processor, index = self._load_shared_processor()
        template_file = None if index is None else spec.sources.templates[index]
        if "generation_config.json" in (place := spec.sources.weights).files:
            config = transformers.GenerationConfig.from_pretrained(place.name, **place.arguments)
        else:
            config = transformers.GenerationConfig.from_model_config(self.load_config())
        return CheckpointDefaults(ChatFormat(processor), config.to_diff_dict(), template_file)

    def _build_processor_key(self) -> object:
        """Returns a cache key that is equal for checkpoints whose processors load identically."""
        arguments = digest(self._pick_arguments("trust_remote_code", "gguf_file"))
        return self.spec.sources.processor_revision(), self.is_vlm, arguments

    @cached(LRUCache(4), key=_build_processor_key)
    def _load_shared_processor(self) -> tuple[Any, int | None]:
        """Loads the processor once for all checkpoints that have the same files for it. Also
        returns the position of its chat template's file in `sources.templates`."""
        processor, file = self._load_with_template({})
        return processor, self.spec.sources.templates.index(file) if file else None

    @cached(LRUCache(64), key=_build_processor_key)
    def fingerprint_processor(self) -> str:
        """Digests what the tokenizer and the processor do, apart from the chat template."""
        fingerprint = fingerprint_chat_format(self.read_defaults().chat)
        return fingerprint or digest(self._build_processor_key())

    def describe_sources(self) -> LoadedFrom:
        """Returns the record of where the weights, adapter, processor and template come from."""
        sources, defaults = self.spec.sources, self.read_defaults()
        template = defaults.chat.template if self.spec.chat_template else None
        adapter = sources.adapter
        return LoadedFrom(
            weights=str(sources.weights),
            adapter=[str(File(adapter, name)) for name in sources.adapter_files if adapter],
            overridden=self._list_overridden_parts(),
            is_base_model=self._is_base_model(),
            processor=str(sources.processor) if self.is_vlm else None,
            tokenizer=str(sources.tokenizer),
            chat_template=str(defaults.template_file or sources.tokenizer) if template else None,
            chat_template_digest=digest(template) if template else None,
        )

    def _is_base_model(self) -> bool:
        """Returns whether the checkpoint has an adapter that changes nothing."""
        sources, adapter = self.spec.sources, self._read_adapter(None)
        base = sources.weights.get_files(sources.weight_files)
        return adapter is not None and adapter.changes_nothing(base)

    def _read_adapter(self, skeleton: Any | None) -> "Adapter | None":
        """Reads the PEFT adapter, if there is one, with layer names matched to `skeleton`."""
        if (place := self.spec.sources.adapter) is None:
            return None
        from tellback.models.checkpoint.adapters import Adapter  # PEFT takes a second to import

        return Adapter(place, self.spec.sources.adapter_files, skeleton)

    def _build_skeleton(self, *, on_vllm: bool) -> Any | None:
        """Builds the model on the meta device. Returns None if transformers cannot know it."""
        architecture = self._describe_architecture()
        if self.spec.args.get("gguf_file") or (on_vllm and architecture.has_remote_code):
            return None
        try:
            return architecture.build_skeleton()
        except Exception as error:
            if on_vllm:  # which has models of its own
                return None
            check_remote_code(error, self.spec.sources.weights, self.spec.flag)
            raise InputError(
                f"transformers cannot run {self.spec.sources.weights} as a "
                f"{'vision' if self.is_vlm else 'text'} model ({get_first_line(error)[:300]}). "
                f"{self._suggest_back_end(architecture)}"
            ) from None

    def _suggest_back_end(self, architecture: weights.Architecture) -> str:
        """Returns advice on which backend to use for a model that transformers cannot build."""
        flag, config = f"--{self.spec.role}", architecture.config
        if not self.is_vlm and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            return f"It is a vision model, so add {flag} hf-multimodal."
        if architecture.has_remote_code:
            return (
                f"Its own code does not offer that interface. Use {flag} "
                f"{'vllm-vlm' if self.is_vlm else 'vllm'} if vLLM supports the model, or serve it "
                f"and use {flag} local-chat-completions."
            )
        return f"Check {flag} and {self.spec.flag}."

    def _describe_architecture(self) -> weights.Architecture:
        """Returns the model's config, with what is needed to build it and run a sample prompt."""
        chat, trusts_code = self.read_defaults().chat, bool(self.spec.args.get("trust_remote_code"))
        sample = partial(chat.encode_sample, Image.new("RGB", (64, 64)) if self.is_vlm else None)
        return weights.Architecture(self.load_config(), self.is_vlm, trusts_code, sample)

    def _check_vocabulary(self, base_rows: int, rows: int) -> None:
        """Raises if tokens that training added are missing from the tokenizer or the embeddings.
        `base_rows` and `rows` count the embeddings before and after the adapter is applied."""
        chat, name = self.read_defaults().chat, self.spec.name
        tokenizer = chat.tokenizer
        if rows > base_rows >= len(tokenizer):
            raise InputError(
                f"{name} has embeddings for {rows} tokens, but its tokenizer, from "
                f"{self.spec.sources.tokenizer}, lacks those that training added. Save the "
                "tokenizer with the checkpoint."
            )
        tokens = tokenizer.encode(chat.render_sample({})) if self.spec.chat_template else []
        if self.spec.sources.adapter:
            # Padding needs no embedding, and Gemma's text models have none for their image token.
            added = tokenizer.get_added_vocab().items()
            tokens += [
                n for text, n in added if n != tokenizer.pad_token_id and "image" not in text
            ]
        if unembedded := [token for token in tokens if token >= rows]:
            token = unembedded[0]
            raise InputError(
                f"The tokenizer of {name} has the token {tokenizer.decode([token])}, for which the "
                "model has no embedding. Save the embeddings with the checkpoint, as PEFT does "
                "with save_embedding_layers=True, or name the right tokenizer with processor=NAME."
            )

    def _list_overridden_parts(self) -> list[str]:
        """Names the checkpoint's own parts that differ from those which the arguments name."""
        finder = self.spec.finder
        unnamed = {k: v for k, v in finder.args.items() if k not in ("processor", "tokenizer")}
        if len(unnamed) == len(finder.args):
            return []
        own_sources = replace(finder, args=unnamed).find_sources()
        trusted = self._pick_arguments("trust_remote_code")
        try:
            processor, _ = assemble_processor(
                own_sources, is_vlm=self.is_vlm, settings=trusted, flag=finder.flag
            )
        except InputError:  # it has none
            return []
        return ChatFormat(processor).list_differences(self.read_defaults().chat)

    def load_config(self) -> Any:
        """Loads the transformers config. Raises InputError if the checkpoint is not a model."""
        place = self.spec.sources.weights
        settings = place.arguments | self._pick_arguments("trust_remote_code", "gguf_file")
        try:
            return transformers.AutoConfig.from_pretrained(place.name, **settings)
        except TellbackError:
            raise
        except Exception as error:
            check_remote_code(error, place, self.spec.flag)
            raise InputError(
                f"pretrained={place} in {self.spec.flag} is not a model: {get_first_line(error)}"
            ) from None

    def _pick_arguments(self, *names: str) -> dict[str, Any]:
        """Returns those of the named arguments that are set, and always `trust_remote_code`."""
        arguments = {name: self.spec.args[name] for name in names if name in self.spec.args}
        # Left out, it would make transformers ask on the terminal.
        return {"trust_remote_code": False} | dict(unwrap_secrets(arguments))


def _count_embeddings(network: Any | None) -> int:
    """Returns the number of rows of the input embeddings, or 0 without a model."""
    return int(network.get_input_embeddings().weight.shape[0]) if network else 0


def _check_device(device: str | None) -> None:
    """Raises if the device does not exist. The harness would silently run on another device."""
    device_type, _, index = str(device or "cpu").partition(":")
    module: Any = getattr(torch, device_type, None)
    if not hasattr(module, "device_count") or not (index or "0").isdigit():
        raise unknown_name_error("device", device, ["cpu", "cuda", "cuda:0", "mps"])
    if int(index or 0) >= module.device_count():
        raise InputError(f"There is no device {device} here. Choose another with --device.")
