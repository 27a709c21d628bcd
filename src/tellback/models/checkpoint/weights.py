"""Accounts for every weight before any is loaded, on a model that has shapes but no values."""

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
from tellback.models.checkpoint.sources import File, Sources
from tellback.models.checkpoint.tensors import (
    Tensors,
    are_copies,
    holds_no_weights,
    is_same,
    plain_name,
    tensors_in,
)
from tellback.utils.errors import InputError, first_few
from tellback.utils.names import natural

# Heads that write no text, and constants that older releases of transformers saved.
_NOT_FOR_TEXT = re.compile(
    r"(?:^|\.)(?:v_head|value_head|mtp\w*|pooler|head|rotary_emb)\.|attn\.(?:masked_)?bias$"
    r"|attention\.(?:masked_)?bias$|\.[kv]_scale$"
)
_FOR_OTHER_MEDIA = re.compile(r"vision|visual|image|audio|projector|connector")


@contextmanager
def quietly() -> Iterator[None]:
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
    config: Any
    sees: bool
    trust_remote_code: bool
    sample: Callable[[], Mapping[str, Tensor]]  # the inputs of a short prompt

    @property
    def is_quantized(self) -> bool:
        return getattr(self.config, "quantization_config", None) is not None

    @property
    def has_own_code(self) -> bool:
        return not type(self.config).__module__.startswith("transformers.models.")

    def skeleton(self) -> Any:
        """The model on torch's meta device, where it takes no memory."""
        loader = transformers.AutoModelForCausalLM
        if self.sees:
            loader = transformers.AutoModelForImageTextToText
        elif self.config.is_encoder_decoder:
            loader = transformers.AutoModelForSeq2SeqLM
        config = deepcopy(self.config)
        vars(config).pop("quantization_config", None)  # which would need its library and a GPU
        with quietly(), torch.device("meta"):
            return loader.from_config(
                config, trust_remote_code=self.trust_remote_code, attn_implementation="eager"
            ).eval()

    def uses(self, names: Collection[str]) -> bool:
        """Whether any of these weights reaches the reply. A vision tower may have parts, such as
        a pooling head, that nothing reads."""
        network = self.skeleton()
        tensors, text = network.state_dict(keep_vars=True), network.get_decoder()
        for_text = nn.ModuleList([text, network.get_output_embeddings()]).state_dict(keep_vars=True)
        if {id(tensors.get(name)) for name in names} & {id(None), *map(id, for_text.values())}:
            return True
        _fill_with_zeros(network.float(), nan=names)
        given: list[object] = []

        def stop(_: nn.Module, args: object, kwargs: object) -> None:
            given.extend(tree_leaves([args, kwargs]))
            raise StopIteration

        text.register_forward_pre_hook(stop, with_kwargs=True)
        with suppress(Exception), torch.no_grad():
            network(**self.sample())
        return not given or any(isinstance(x, Tensor) and bool(x.isnan().any()) for x in given)


def _fill_with_zeros(network: Any, *, nan: Collection[str]) -> None:
    """Each tensor is a view of one number, so even a large model takes no memory."""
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
    """Refuses weights that the model lacks, has no place for, or has in another shape."""
    stored = tensors_in(_files(sources.weights, sources.weight_files), "meta")
    with quietly():
        _, found = type(skeleton).from_pretrained(
            None,
            config=skeleton.config,
            state_dict=stored,
            device_map="meta",
            key_mapping=args.get("key_mapping"),
            use_kernels=False,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    missing, extra = found["missing_keys"], found["unexpected_keys"]
    if architecture.is_quantized:  # each method has names and shapes of its own for a layer's parts
        layers = {name.rpartition(".")[0] for name in extra}
        is_spelt_out = any(".experts." in name for name in extra)
        missing = {n for n in missing if n.rpartition(".")[0] not in layers}
        missing = {n for n in missing if not (is_spelt_out and ".experts." in n)}
        check_missing(sources.weights, missing, architecture)
        return
    check_missing(sources.weights, missing, architecture, extra)
    for name, shape, wanted in sorted(found["mismatched_keys"]):
        remedy = "Put the config.json that it was trained with beside it"
        if 0 in shape:
            remedy = "It was saved under ZeRO-3 without being gathered, so run zero_to_fp32.py"
        raise InputError(
            f"In {sources.weights}, {name} has the shape {list(shape)}, and config.json asks for "
            f"{list(wanted)}. {remedy}."
        )
    ignored = str(args.get("ignore_weights") or "")
    if extra := [
        n for n in extra if not (_is_spare(n, architecture) or layout.is_ignored(n, ignored))
    ]:
        raise InputError(
            f"{sources.weights} has {len(extra)} weight(s) for which its config.json has no place "
            f"({first_few(sorted(extra, key=natural), 3)}), so it would answer without them. Put "
            "the config.json that it was trained with beside it, and merge any adapter first. If "
            "they play no part in its replies, name them in ignore_weights=PATTERN."
        )


def _is_spare(name: str, architecture: Architecture) -> bool:
    text = architecture.config.get_text_config()
    layer = re.search(r"\blayers\.(\d+)\.", name)
    drafting = getattr(text, "num_nextn_predict_layers", 0)  # layers that only speed up decoding
    if layer and drafting and int(layer[1]) >= text.num_hidden_layers:
        return True
    return bool(
        _NOT_FOR_TEXT.search(name) or (not architecture.sees and _FOR_OTHER_MEDIA.search(name))
    )


def check_missing(
    weights: Place,
    missing: Collection[str],
    architecture: Architecture,
    extra: Collection[str] = (),
) -> None:
    """transformers fills in missing weights at random, and only logs it."""
    if missing and architecture.uses(missing):
        other_names = f" It has others, with names such as {min(extra)}." if extra else ""
        raise InputError(
            f"{weights} lacks {len(missing)} of the model's weights "
            f"({first_few(sorted(missing, key=natural), 3)}), so random ones would take their "
            f"place.{other_names} Save the whole model again with save_pretrained, after "
            "unwrapping it and merging any adapter."
        )


def check_files(sources: Sources, flag: str) -> None:
    """Refuses a file of weights that is not loaded, unless it is a copy of what is."""
    if not sources.is_adapter_named and sources.adapter:
        _check_is_unmerged(sources, sources.adapter, flag)
    for file in (file for file in sources.unexplained if not holds_no_weights(file)):
        with suppress(InputError):
            if are_copies(tensors_in([file]), _loaded(sources)):
                continue
        if file.place == sources.weights and layout.is_of_a_whole_model(file.name):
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
    """Applied to weights into which it has been merged, an adapter would count twice."""
    base = adapter.settings(ADAPTER_CONFIG).get("base_model_name_or_path")
    if not base and str(adapter).endswith("/lora_adapter"):  # as verl's merger leaves it
        return
    named = Place.at(Path(str(base)).expanduser())
    is_itself = Path(named.name).resolve() == Path(sources.weights.name).resolve()
    if not is_itself and (files := layout.model_files(named, {})):
        own = tensors_in(_files(sources.weights, sources.weight_files))
        if are_copies(own, tensors_in(_files(named, files))):
            return
    inside = str(adapter).removeprefix(str(sources.weights)).strip("/") or "adapter_model.*"
    raise InputError(
        f"{sources.weights} has a whole model, and also an adapter in {adapter}. "
        f"If the adapter is still to be applied, add peft={adapter} to {flag}. If it "
        f"has been merged into those weights, add ignore_weights={inside}."
    )


def has_untied_head(sources: Sources, skeleton: Any) -> bool:
    """Whether the files have an output head that differs from the table that it is tied to."""
    tied = {plain_name(a): plain_name(b) for a, b in skeleton.all_tied_weights_keys.items()}
    files = _files(sources.weights, sources.weight_files)
    stored = {
        plain_name(name): tensor for name, tensor in tensors_in(files if tied else []).items()
    }
    return any(
        not is_same(stored[a], stored[b]) for a, b in tied.items() if {a, b} <= stored.keys()
    )


def _loaded(sources: Sources) -> Tensors:
    is_here = all(map(sources.weights.has_on_disk, sources.weight_files))
    base = tensors_in(_files(sources.weights, sources.weight_files if is_here else []))
    trained = tensors_in(_files(sources.adapter, sources.adapter_files)) if sources.adapter else {}
    return {plain_name(name): tensor for name, tensor in [*base.items(), *trained.items()]}


def _files(place: Place, names: list[str]) -> list[File]:
    return [File(place, name) for name in names]
