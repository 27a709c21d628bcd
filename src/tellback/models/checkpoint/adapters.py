"""Reads LoRA and other PEFT adapters, and checks that every part of one fits its base model."""

import math
import re
import warnings
from collections.abc import Collection, Iterable, Mapping
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any

import peft
import torch
from peft.mapping import PEFT_TYPE_TO_PREFIX_MAPPING
from peft.tuners.tuners_utils import check_target_module_exists
from peft.utils.other import get_pattern_key
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn.functional import pad

from tellback.models.checkpoint.places import ADAPTER_CONFIG, File, Place
from tellback.models.checkpoint.tensors import (
    NameResolver,
    Tensors,
    are_copies,
    read_tensors,
    strip_wrappers,
)
from tellback.utils.errors import InputError, join_few
from tellback.utils.names import natural_sort_key

_PREFIX = "base_model.model."
_FACTOR = re.compile(r"\.lora_(?:embedding_)?[AB]\b")
_EMBEDDING_OR_HEAD = re.compile(r"\.lora_embedding_[AB]\b|\.(?:lm_head|embed_out|output)\.lora_")
_VISION_MODULES = re.compile(r"vision|visual|connector|projector|merger")
_VARIANTS = ("alora_invocation_tokens", "layer_replication", "use_bdlora", "use_qalora")
_BASE_CHANGING_INITS = ("pissa", "olora", "corda", "loftq", "lora_ga")  # of init_lora_weights
# PEFT warns of what is checked here, and of settings that matter only in training.
_ignore_warnings = partial(warnings.catch_warnings, action="ignore")


class Adapter:
    """A PEFT adapter: low-rank `updates`, and any `replacements` for full weights.

    `network` is the base model, with or without values. Without one, the names stay as saved.
    """

    def __init__(self, place: Place, files: list[str], network: Any | None) -> None:
        """Reads the adapter's config and tensors, and matches their names to the base model."""
        self._place = place
        self.config = _load_config(place)
        self._modules_to_save = list(getattr(self.config, "modules_to_save", None) or [])
        self._is_lora = self.config.peft_type == "LORA"
        self.updates: Tensors = {}
        self.replacements: Tensors = {}
        self._layers: dict[str, str] = {}  # maps each layer's current name to its saved name
        weights = NameResolver(network.state_dict() if network else [])
        layers = NameResolver(_list_layers(network) if network else [])
        # The adapter's own file is read last, so that its tensors override any others.
        for name, tensor in read_tensors(place.get_files(reversed(files))).items():
            if current_name := weights.find(name):
                self.replacements[current_name] = tensor
            elif ".original_module." not in name:  # PEFT's frozen copy of a replaced module
                self.updates[self._rename_tensor(name, layers)] = tensor
        if network:
            self._fit_config(network)

    def _rename_tensor(self, name: str, layers: NameResolver) -> str:
        """Returns a saved tensor's name with its layer's current name, and records the pair."""
        marker = f".{PEFT_TYPE_TO_PREFIX_MAPPING.get(self.config.peft_type)}"
        saved, has_marker, rest = name.partition(marker)
        if not has_marker or saved.endswith(".base_layer") or not (layer := layers.find(saved)):
            return name
        self._layers[layer] = saved.removeprefix(_PREFIX)
        return _PREFIX + layer + marker + rest.replace(".default", "")

    def _fit_config(self, network: Any) -> None:
        """Rewrites the adapter's config to target exactly the layers that it has updates for."""
        config, layers = self.config, _list_layers(network)
        targeted = _find_targeted_layers(config, layers)
        is_renamed = any(layer != saved for layer, saved in self._layers.items())
        for module in self._modules_to_save:
            if not any(f".{strip_wrappers(module)}." in f".{name}" for name in self.replacements):
                # PEFT lists the heads of other tasks too, whether or not the model has them.
                self._check_none_missing(
                    [name for name, _ in network.named_modules() if name.endswith(module)]
                )
        if self._modules_to_save:
            config.modules_to_save = config.modules_to_tie = None
        are_all_layers = all(
            name.startswith(_PREFIX) and ".experts." not in name for name in self.updates
        )
        if not (self._is_lora and self._layers and are_all_layers):
            return  # PEFT handles these itself, and `check_fit` finds any missing weights
        missing = targeted - self._layers.keys()
        if is_renamed or not config.base_model_name_or_path:
            # A pattern for other names, or verl's guess at one, also matches parts never trained.
            kinds = set(map(_mask_numbers, self._layers))
            ends = set(map(_get_leaf, self._layers))
            missing = {n for n in missing if _mask_numbers(n) in kinds or _get_leaf(n) not in ends}
        self._check_none_missing(missing)
        if is_renamed or _find_targeted_layers(config, layers) != self._layers.keys():
            for patterns in ("rank_pattern", "alpha_pattern"):
                old = getattr(config, patterns) or {}
                keys = {n: get_pattern_key(old, saved) for n, saved in self._layers.items()}
                setattr(config, patterns, {n: old[key] for n, key in keys.items() if key in old})
            config.target_modules = set(self._layers)
            config.exclude_modules = config.layers_to_transform = config.layers_pattern = None

    def _check_none_missing(self, names: Collection[str]) -> None:
        """Raises if `names`, the weights that the adapter should have but lacks, is not empty."""
        if names:
            raise self._mismatch_error(f"it has no weights for {_format_names(names)}")

    def _mismatch_error(self, why: str) -> InputError:
        return InputError(
            f"The adapter in {self._place} does not fit this base model: {why}. Check that it was "
            "saved whole, and name the model that it was trained on: pretrained=BASE,peft=FOLDER."
        )

    def check_fit(self, skeleton: Any) -> None:
        """Raises if the adapter does not fit `skeleton`, a meta-device model that this modifies."""
        config = deepcopy(self.config)
        config.base_model_name_or_path = None
        if isinstance(getattr(config, "init_lora_weights", None), str):
            config.init_lora_weights = True  # any other needs the base's values
        self._replace_weights(skeleton)
        try:
            with _ignore_warnings(), torch.device("meta"):
                network = peft.get_peft_model(skeleton, config)
                shapes = {name: tensor.to("meta") for name, tensor in self.updates.items()}
                result = peft.set_peft_model_state_dict(network, shapes)
        except (ValueError, RuntimeError, KeyError) as error:
            raise self._mismatch_error(
                " ".join(str(error).split("\n")[:2]).strip(" .")[:300]
            ) from None
        if config.is_prompt_learning:  # whose one tensor PEFT loads by itself, or else raises
            return
        if unused := [name.removeprefix(_PREFIX) for name in result.unexpected_keys]:
            raise self._mismatch_error(f"the model has no place for {_format_names(unused)}")
        expected = peft.get_peft_model_state_dict(network, save_embedding_layers=False)
        wanted, tensors = set(map(strip_wrappers, expected)), network.state_dict(keep_vars=True)
        # A tied weight is loaded under only one of its names.
        loaded_ids = {id(t) for name, t in tensors.items() if name not in result.missing_keys}
        unloaded = [name for name in result.missing_keys if id(tensors.get(name)) not in loaded_ids]
        missing = [n for n in unloaded if ".default" in n and strip_wrappers(n) in wanted]
        self._check_none_missing([name.removeprefix(_PREFIX) for name in missing])

    def apply(self, network: Any, scratch: Path) -> Any:
        """Applies the adapter to a loaded model, and returns the PEFT model."""
        self._replace_weights(network)
        with _ignore_warnings():
            return peft.PeftModel.from_pretrained(network, str(self.save(scratch)))

    def save(self, scratch: Path) -> Path:
        """Writes the updates under their current names into a new folder, and returns that."""
        self.config.save_pretrained(str(folder := scratch / "adapter"))
        copies = {name: tensor.contiguous().clone() for name, tensor in self.updates.items()}
        save_file(copies, folder / "adapter_model.safetensors")
        return folder

    @torch.no_grad()
    def _replace_weights(self, network: Any) -> None:
        """Copies the adapter's full weights into the model, resizing embeddings if need be."""
        if not self.replacements:
            return
        table, head = network.get_input_embeddings(), network.get_output_embeddings()
        for name, tensor in self.replacements.items():
            is_by_token = network.get_submodule(name.rpartition(".")[0]) in (table, head)
            if is_by_token and len(tensor) != table.weight.shape[0]:
                self._resize_embeddings(network, len(tensor))
                table, head = network.get_input_embeddings(), network.get_output_embeddings()
        written: set[int] = set()
        for name, tensor in self.replacements.items():
            parent, _, attribute = name.rpartition(".")
            module = network.get_submodule(parent)
            old = getattr(module, attribute)
            if old.shape != tensor.shape:
                raise self._mismatch_error(
                    f"its {name} has the shape {list(tensor.shape)}, not {list(old.shape)}"
                )
            if hasattr(module, "_hf_hook") and old.is_meta:
                raise InputError(
                    f"The adapter in {self._place} replaces {name}, which is offloaded. Give the "
                    "model more memory, or merge the adapter first."
                )
            is_tied = module in (table, head) and table.weight is head.weight
            if is_tied and (id(old) in written or self._was_untied(parent)):
                setattr(module, attribute, nn.Parameter(tensor.to(old, copy=True)))
            else:
                written.add(id(old.copy_(tensor)))

    def _resize_embeddings(self, network: Any, rows: int) -> None:
        """Resizes the embeddings. Raises unless the adapter replaces them and the head."""
        ends = (network.get_input_embeddings().weight, network.get_output_embeddings().weight)
        tensors = network.state_dict(keep_vars=True)
        replaced = {id(tensors[name]) for name in self.replacements}
        self._check_none_missing(
            [n for n, t in tensors.items() if id(t) in set(map(id, ends)) - replaced]
        )
        network.resize_token_embeddings(rows, mean_resizing=False)

    def _was_untied(self, module: str) -> bool:
        """Returns whether training untied a module, as PEFT does for those in `modules_to_save`."""
        is_listed = any(module.endswith(strip_wrappers(name)) for name in self._modules_to_save)
        return is_listed and not getattr(self.config, "ensure_weight_tying", False)

    def changes_nothing(self, base: Iterable[File]) -> bool:
        """Returns whether the adapter leaves the base model as it is, like an untrained LoRA."""

        def is_zero(name: str, tensor: Tensor) -> bool:
            """Returns whether this LoRA factor or its partner is all zeros."""
            other = self.updates.get(re.sub(r"(?<=_)[AB]\b", _swap_factor_letter, name), tensor)
            return not (tensor.any() and other.any())

        factors = {name: tensor for name, tensor in self.updates.items() if _FACTOR.search(name)}
        if not (self._is_lora and all(is_zero(*pair) for pair in factors.items())):
            return False
        full_weights = {name: t for name, t in self.updates.items() if ".lora_" not in name}
        full_weights |= self.replacements
        return not full_weights or are_copies(full_weights, read_tensors(base))

    def check_for_vllm(self, args: Mapping[str, Any]) -> None:
        """Raises if vLLM, with these model arguments, would apply only a part of the adapter."""
        init = str(getattr(self.config, "init_lora_weights", ""))
        others = [n for n in self.updates if _EMBEDDING_OR_HEAD.search(n) or not _FACTOR.search(n)]
        lost = [*self.replacements, *others]
        if lost or init.startswith(_BASE_CHANGING_INITS):
            what = _format_names(lost) if lost else f"its base model's weights, as {init} does"
            raise InputError(
                f"The adapter in {self._place} also changes {what}, which vLLM would ignore. Use "
                "the hf backends, or merge the adapter first."
            )
        if variants := [name for name in _VARIANTS if getattr(self.config, name, None)]:
            raise InputError(
                f"The adapter in {self._place} sets {variants[0]}, a variant of LoRA that vLLM "
                "lacks. Use the hf backends."
            )
        in_tower = any(map(_VISION_MODULES.search, self.updates))
        if in_tower and not args.get("enable_tower_connector_lora"):
            raise InputError(
                f"The adapter in {self._place} also changes the vision tower or its connector, "
                "which vLLM would ignore. Use --model hf-multimodal, or add "
                "enable_tower_connector_lora=True to --model_args if vLLM supports that for this "
                "model."
            )
        has_patterns = self.config.rank_pattern or self.config.alpha_pattern
        if has_patterns and getattr(self.config, "target_parameters", None):
            raise InputError(
                f"The adapter in {self._place} has a rank_pattern or an alpha_pattern together "
                "with target_parameters. Use the hf backends, or merge the adapter first."
            )

    def remove_patterns(self) -> None:
        """Turns a LoRA with `rank_pattern` or `alpha_pattern` into an equal one without them.

        Each layer's factors are padded with zeros to the highest rank, and take in its scale. The
        result does not depend on how vLLM matches patterns with names.
        """
        config = self.config
        ranks, alphas = config.rank_pattern or {}, config.alpha_pattern or {}
        if not (ranks or alphas):
            return
        highest = max([config.r, *ranks.values()])

        def compute_scale(rank: int, alpha: float) -> float:
            return alpha / (math.sqrt(rank) if config.use_rslora else rank)

        for name, factor in self.updates.items():
            layer = name.removeprefix(_PREFIX).partition(".lora_")[0]
            rank = ranks.get(get_pattern_key(ranks, layer), config.r)
            alpha = alphas.get(get_pattern_key(alphas, layer), config.lora_alpha)
            if ".lora_A" in name:
                self.updates[name] = pad(factor, (0, 0, 0, highest - rank))
            else:
                scale = compute_scale(rank, alpha) / compute_scale(highest, config.lora_alpha)
                self.updates[name] = pad(factor.float() * scale, (0, highest - rank))
        config.r, config.rank_pattern, config.alpha_pattern = highest, {}, {}


def _load_config(place: Place) -> Any:
    """Loads an adapter's PEFT config. Raises if it is invalid or cannot be applied correctly."""
    path = place.path(ADAPTER_CONFIG)
    try:
        with _ignore_warnings():
            config = peft.PeftConfig.from_pretrained(str(path.parent))
    except Exception as error:
        raise InputError(f"{path}: is not a valid PEFT configuration ({error}).") from None
    layer_alphas = getattr(config, "alpha_pattern", None) or {}
    if not getattr(config, "lora_alpha", 1) or not all(layer_alphas.values()):
        raise InputError(
            f"{place}/{ADAPTER_CONFIG} has a lora_alpha of 0, which scales the adapter to nothing. "
            "verl's merger writes that. Put in the lora_alpha that it was trained with."
        )
    if str(getattr(config, "init_lora_weights", "")).startswith("pissa_niter"):
        raise InputError(
            f"The adapter in {place} was trained on weights that a randomised PiSSA had changed, "
            "and loading would change them in another way. Name the plain LoRA that the trainer "
            "converted it to, such as pissa_converted, or the merged model."
        )
    config.inference_mode = True
    return config


def _list_layers(network: Any) -> list[str]:
    """Returns the names of the modules that have a weight of their own."""
    return [name for name, module in network.named_modules() if "weight" in module._parameters]


def _find_targeted_layers(config: Any, layers: list[str]) -> set[str]:
    """Returns the layers that a PEFT config's `target_modules` match."""
    if not getattr(config, "target_modules", None):
        return set()
    return {name for name in layers if check_target_module_exists(config, name)}


def _mask_numbers(layer: str) -> str:
    """Returns a layer's name with "#" in place of each number."""
    return re.sub(r"\d+", "#", layer)


def _get_leaf(layer: str) -> str:
    """Returns the last part of a dotted module name."""
    return layer.rpartition(".")[2]


def _swap_factor_letter(letter: re.Match[str]) -> str:
    """Returns "B" for a match of "A", and "A" for "B"."""
    return "B" if letter[0] == "A" else "A"


def _format_names(names: Collection[str]) -> str:
    """Joins the first few names in natural order, for an error message."""
    return join_few(sorted(names, key=natural_sort_key), 3)
