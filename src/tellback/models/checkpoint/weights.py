"""Checks the stored weights before any is loaded, against a model with shapes but no values."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from tellback.models.checkpoint import layout
from tellback.models.checkpoint.places import ADAPTER_CONFIG, Place
from tellback.models.checkpoint.sources import Sources
from tellback.models.checkpoint.tensors import (
    Tensors,
    are_copies,
    are_equal_tensors,
    holds_no_weights,
    read_tensors,
    strip_wrappers,
)
from tellback.utils.errors import InputError, join_few
from tellback.utils.names import natural_sort_key

# Heads that write no text, and constants that older releases of transformers saved.
_NOT_FOR_TEXT = re.compile(
    r"(?:^|\.)(?:v_head|value_head|mtp\w*|pooler|head|rotary_emb)\.|attn\.(?:masked_)?bias$"
    r"|attention\.(?:masked_)?bias$|\.[kv]_scale$"
)
_FOR_OTHER_MEDIA = re.compile(r"vision|visual|image|audio|projector|connector")


@contextmanager
def silence_transformers() -> Iterator[None]:
    """Hides transformers' progress bar and its report, which tellback gives in its own words."""
    logging = transformers.logging
    level, had_bar = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if had_bar:
            logging.enable_progress_bar()


@dataclass(frozen=True)
class Architecture:
    """A model's config, with what is needed to build the model and to run a sample prompt."""

    config: Any
    is_vlm: bool
    trust_remote_code: bool
    sample: Callable[[], Mapping[str, Tensor]]  # the inputs of a short prompt

    @property
    def is_quantized(self) -> bool:
        return getattr(self.config, "quantization_config", None) is not None

    @property
    def has_remote_code(self) -> bool:
        """Whether the config's class comes from outside transformers' own models."""
        return not type(self.config).__module__.startswith("transformers.models.")

    def build_skeleton(self) -> Any:
        """Builds the model on torch's meta device, where it takes no memory."""
        loader = transformers.AutoModelForCausalLM
        if self.is_vlm:
            loader = transformers.AutoModelForImageTextToText
        elif self.config.is_encoder_decoder:
            loader = transformers.AutoModelForSeq2SeqLM
        config = deepcopy(self.config)
        vars(config).pop("quantization_config", None)  # which would need its library and a GPU
        with silence_transformers(), torch.device("meta"):
            return loader.from_config(
                config, trust_remote_code=self.trust_remote_code, attn_implementation="eager"
            ).eval()

    def uses_any(self, names: Collection[str]) -> bool:
        """Returns whether any of these weights affects a reply. A vision tower's pooling head may
        not. The weights are set to NaN, to see whether NaN reaches the text decoder."""
        network = self.build_skeleton()
        tensors, decoder = network.state_dict(keep_vars=True), network.get_decoder()
        text_modules = nn.ModuleList([decoder, network.get_output_embeddings()])
        for_text = text_modules.state_dict(keep_vars=True)
        if {id(tensors.get(name)) for name in names} & {id(None), *map(id, for_text.values())}:
            return True
        _fill_with_zeros(network.float(), nan=names)
        decoder_inputs: list[object] = []

        def capture_inputs(_: nn.Module, args: object, kwargs: object) -> None:
            """Records the inputs of the text decoder, and aborts the forward pass."""
            decoder_inputs.extend(tree_leaves([args, kwargs]))
            raise StopIteration

        decoder.register_forward_pre_hook(capture_inputs, with_kwargs=True)
        with suppress(Exception), torch.no_grad():
            network(**self.sample())
        has_nan = any(isinstance(x, Tensor) and bool(x.isnan().any()) for x in decoder_inputs)
        return has_nan or not decoder_inputs


def _fill_with_zeros(network: Any, *, nan: Collection[str]) -> None:
    """Fills the model with zeros, and the tensors named in `nan` with NaN. Each tensor is a view of
    one number, so even a large model takes no memory."""
    for prefix, module in network.named_modules():
        for table in (module._parameters, module._buffers):
            for name, old in table.items():
                if old is not None:
                    is_nan = f"{prefix}.{name}".lstrip(".") in nan and old.is_floating_point()
                    value = torch.full((), torch.nan if is_nan else 0, dtype=old.dtype)
                    table[name] = value.expand(old.shape)


def check_tensors(
    sources: Sources, architecture: Architecture, skeleton: Any, args: Mapping[str, Any]
) -> None:
    """Raises if a weight is missing from the files, is not in the model, or has another shape."""
    stored = read_tensors(sources.weights.get_files(sources.weight_files), "meta")
    with silence_transformers():
        _, loading_info = type(skeleton).from_pretrained(
            None,
            config=skeleton.config,
            state_dict=stored,
            device_map="meta",
            key_mapping=args.get("key_mapping"),
            use_kernels=False,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    missing, extra = loading_info["missing_keys"], loading_info["unexpected_keys"]
    if architecture.is_quantized:  # each method has names and shapes of its own for a layer's parts
        layers = {name.rpartition(".")[0] for name in extra}
        has_separate_experts = any(".experts." in name for name in extra)
        missing = {n for n in missing if n.rpartition(".")[0] not in layers}
        missing = {n for n in missing if not (has_separate_experts and ".experts." in n)}
        check_missing(sources.weights, missing, architecture)
        return
    check_missing(sources.weights, missing, architecture, extra)
    if loading_info["mismatched_keys"]:
        name, shape, wanted = min(loading_info["mismatched_keys"])
        remedy = "Put the config.json that it was trained with beside it"
        if 0 in shape:
            remedy = "It was saved under ZeRO-3 without being gathered, so run zero_to_fp32.py"
        raise InputError(
            f"In {sources.weights}, {name} has the shape {list(shape)}, and config.json asks for "
            f"{list(wanted)}. {remedy}."
        )
    ignored = str(args.get("ignore_weights") or "")
    extra = [name for name in extra if not layout.is_ignored(name, ignored)]
    if extra := [name for name in extra if not _is_unused_weight(name, architecture)]:
        raise InputError(
            f"{sources.weights} has {len(extra)} weight(s) for which its config.json has no place "
            f"({join_few(sorted(extra, key=natural_sort_key), 3)}), so it would answer without "
            "them. Put the config.json that it was trained with beside it, and merge any adapter "
            "first. If they play no part in its replies, name them in ignore_weights=PATTERN."
        )


def _is_unused_weight(name: str, architecture: Architecture) -> bool:
    """Returns whether a stored weight that the model lacks has no part in generating text."""
    text = architecture.config.get_text_config()
    layer = re.search(r"\blayers\.(\d+)\.", name)
    drafting = getattr(text, "num_nextn_predict_layers", 0)  # layers that only speed up decoding
    if layer and drafting and int(layer[1]) >= text.num_hidden_layers:
        return True
    return bool(
        _NOT_FOR_TEXT.search(name) or (not architecture.is_vlm and _FOR_OTHER_MEDIA.search(name))
    )


def check_missing(
    weights: Place,
    missing: Collection[str],
    architecture: Architecture,
    extra: Collection[str] = (),
) -> None:
    """Raises if the model uses a missing weight. transformers would initialise it at random."""
    if missing and architecture.uses_any(missing):
        other_names = f" It has others, with names such as {min(extra)}." if extra else ""
        raise InputError(
            f"{weights} lacks {len(missing)} of the model's weights "
            f"({join_few(sorted(missing, key=natural_sort_key), 3)}), so random ones would take "
            f"their place.{other_names} Save the whole model again with save_pretrained, after "
            "unwrapping it and merging any adapter."
        )


def check_files(sources: Sources, flag: str) -> None:
    """Raises if a weight file would not be loaded, unless it is a copy of the loaded weights."""
    if not sources.is_adapter_named and sources.adapter:
        _check_is_unmerged(sources, sources.adapter, flag)
    for file in (file for file in sources.unexplained if not holds_no_weights(file)):
        with suppress(InputError):
            if are_copies(read_tensors([file]), _read_loaded_tensors(sources)):
                continue
        if file.place == sources.weights and layout.is_full_model_file(file.name):
            raise InputError(
                f"{file.place} holds two different models. {sources.weight_files[0]} would be "
                f"loaded, and {file.name} would not. Remove the one that is left over from an "
                "earlier save."
            )
        raise InputError(
            f"{file} holds weights that would not be loaded, so the model that is scored may not "
            "be the one that was trained. If they belong to it, merge them into the checkpoint. "
            f"If not, move the file away, or add ignore_weights={file.name} to {flag}."
        )


def _check_is_unmerged(sources: Sources, adapter: Place, flag: str) -> None:
    """Raises unless an adapter inside a checkpoint is known not to be merged into its weights. A
    merged adapter would be applied twice."""
    base = adapter.read_json(ADAPTER_CONFIG).get("base_model_name_or_path")
    if not base and str(adapter).endswith("/lora_adapter"):  # as verl's merger leaves it
        return
    base_place = Place.from_folder(Path(str(base)).expanduser())
    is_itself = Path(base_place.name).resolve() == Path(sources.weights.name).resolve()
    if not is_itself and (files := layout.list_model_files(base_place, {})):
        stored = read_tensors(sources.weights.get_files(sources.weight_files))
        if are_copies(stored, read_tensors(base_place.get_files(files))):
            return
    inside = str(adapter).removeprefix(str(sources.weights)).strip("/") or "adapter_model.*"
    raise InputError(
        f"{sources.weights} has a whole model, and also an adapter in {adapter}. "
        f"If the adapter is still to be applied, add peft={adapter} to {flag}. If it "
        f"has been merged into those weights, add ignore_weights={inside}."
    )


def has_untied_head(sources: Sources, skeleton: Any) -> bool:
    """Returns whether the stored output head differs from the embeddings that it is tied to."""
    tied = {strip_wrappers(a): strip_wrappers(b) for a, b in skeleton.all_tied_weights_keys.items()}
    if not tied:
        return False
    stored = _read_unwrapped(sources.weights, sources.weight_files)
    pairs = [(stored[a], stored[b]) for a, b in tied.items() if a in stored and b in stored]
    return not all(are_equal_tensors(*pair) for pair in pairs)


def _read_loaded_tensors(sources: Sources) -> Tensors:
    """Returns the tensors of the base model and of the adapter, by names without wrappers."""
    tensors: Tensors = {}
    if all(map(sources.weights.has_on_disk, sources.weight_files)):
        tensors |= _read_unwrapped(sources.weights, sources.weight_files)
    if sources.adapter:
        tensors |= _read_unwrapped(sources.adapter, sources.adapter_files)
    return tensors


def _read_unwrapped(place: Place, files: list[str]) -> Tensors:
    """Returns the tensors in these files, by their names without the levels that wrappers add."""
    return {strip_wrappers(name): t for name, t in read_tensors(place.get_files(files)).items()}
