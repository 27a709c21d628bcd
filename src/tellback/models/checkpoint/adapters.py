"""LoRA and other PEFT adapters, fitted to their base model so that no part of one is lost."""

import math
import re
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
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

from tellback.models.checkpoint.places import ADAPTER_CONFIG, Place
from tellback.models.checkpoint.sources import File
from tellback.models.checkpoint.tensors import Names, Tensors, are_copies, plain_name, tensors_in
from tellback.utils.errors import InputError, first_few
from tellback.utils.names import natural

_PREFIX = "base_model.model."
_FACTOR = re.compile(r"\.lora_(?:embedding_)?[AB]\b")
_ON_TOKENS = re.compile(r"\.lora_embedding_[AB]\b|\.(?:lm_head|embed_out|output)\.lora_")
_OUTSIDE_THE_LANGUAGE_MODEL = re.compile(r"vision|visual|connector|projector|merger")
_VARIANTS = ("alora_invocation_tokens", "layer_replication", "use_bdlora", "use_qalora")
_CHANGES_ITS_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")  # ways to begin a LoRA


class Adapter:
    """Its files hold low-rank `updates`, and may hold `replacements` for whole weights.

    `network` is the base model, with or without values. Without one, the names stay as saved.
    """

    def __init__(self, place: Place, files: list[str], network: Any | None) -> None:
        self._place = place
        self.config = _config_of(place)
        self._saved_whole = list(getattr(self.config, "modules_to_save", None) or [])
        self._is_lora = self.config.peft_type == "LORA"
        self.updates: Tensors = {}
        self.replacements: Tensors = {}
        self._layers: dict[str, str] = {}  # the name under which each was saved, by today's
        weights = Names(network.state_dict() if network else [])
        layers = Names(_layers_of(network) if network else [])
        # The adapter's own file is read last, so that it has the last word.
        for name, tensor in tensors_in(File(place, file) for file in reversed(files)).items():
            if found := weights.find(name):
                self.replacements[found] = tensor
            elif ".original_module." not in name:  # PEFT's frozen copy of a replaced module
                self.updates[self._renamed(name, layers)] = tensor
        if network:
            self._fit_config(network)

    def _renamed(self, name: str, layers: Names) -> str:
        marker = f".{PEFT_TYPE_TO_PREFIX_MAPPING.get(self.config.peft_type)}"
        saved, found, rest = name.partition(marker)
        if not found or saved.endswith(".base_layer") or not (layer := layers.find(saved)):
            return name
        self._layers[layer] = saved.removeprefix(_PREFIX)
        return _PREFIX + layer + marker + rest.replace(".default", "")

    def _fit_config(self, network: Any) -> None:
        """Makes the configuration name just the layers that the files have updates for."""
        config, layers = self.config, _layers_of(network)
        targeted = _targeted(config, layers)
        is_renamed = any(layer != saved for layer, saved in self._layers.items())
        for module in self._saved_whole:
            if not any(f".{plain_name(module)}." in f".{name}" for name in self.replacements):
                # PEFT lists the heads of other tasks too, whether or not the model has them.
                self._refuse_lacking(
                    [name for name, _ in network.named_modules() if name.endswith(module)]
                )
        if self._saved_whole:
            config.modules_to_save = config.modules_to_tie = None
        are_all_layers = all(
            name.startswith(_PREFIX) and ".experts." not in name for name in self.updates
        )
        if not (self._is_lora and self._layers and are_all_layers):
            return  # PEFT has its own ways with these, and `check` sees what they leave out
        lacking = targeted - self._layers.keys()
        if is_renamed or not config.base_model_name_or_path:
            # A pattern for other names, or verl's guess at one, also matches parts never trained.
            kinds, ends = set(map(_kind, self._layers)), set(map(_last_part, self._layers))
            lacking = {n for n in lacking if _kind(n) in kinds or _last_part(n) not in ends}
        self._refuse_lacking(lacking)
        if is_renamed or _targeted(config, layers) != self._layers.keys():
            for patterns in ("rank_pattern", "alpha_pattern"):
                old = getattr(config, patterns) or {}
                keys = {n: get_pattern_key(old, saved) for n, saved in self._layers.items()}
                setattr(config, patterns, {n: old[key] for n, key in keys.items() if key in old})
            config.target_modules = set(self._layers)
            config.exclude_modules = config.layers_to_transform = config.layers_pattern = None

    def _refuse_lacking(self, names: Collection[str]) -> None:
        if names:
            raise self._does_not_fit(f"it has no weights for {_listed(names)}")

    def _does_not_fit(self, why: str) -> InputError:
        return InputError(
            f"The adapter in {self._place} does not fit this base model: {why}. Check that it was "
            "saved whole, and name the model that it was trained on: pretrained=BASE,peft=FOLDER."
        )

    def check(self, skeleton: Any) -> None:
        """Tries it on a model without values, which it uses up."""
        config = deepcopy(self.config)
        config.base_model_name_or_path = None
        if isinstance(getattr(config, "init_lora_weights", None), str):
            config.init_lora_weights = True  # any other needs the base's values
        self._replace_weights(skeleton)
        try:
            with _without_warnings(), torch.device("meta"):
                network = peft.get_peft_model(skeleton, config)
                shapes = {name: tensor.to("meta") for name, tensor in self.updates.items()}
                found = peft.set_peft_model_state_dict(network, shapes)
        except (ValueError, RuntimeError, KeyError) as error:
            raise self._does_not_fit(
                " ".join(str(error).split("\n")[:2]).strip(" .")[:300]
            ) from None
        if config.is_prompt_learning:  # whose one tensor PEFT loads by itself, or else raises
            return
        if unused := [name.removeprefix(_PREFIX) for name in found.unexpected_keys]:
            raise self._does_not_fit(f"the model has no place for {_listed(unused)}")
        own = peft.get_peft_model_state_dict(network, save_embedding_layers=False)
        wanted, tensors = set(map(plain_name, own)), network.state_dict(keep_vars=True)
        # A tied weight is loaded under only one of its names.
        given = {id(tensor) for name, tensor in tensors.items() if name not in found.missing_keys}
        self._refuse_lacking(
            [
                name.removeprefix(_PREFIX)
                for name in found.missing_keys
                if ".default" in name
                and plain_name(name) in wanted
                and id(tensors[name]) not in given
            ]
        )

    def applied(self, network: Any, scratch: Path) -> Any:
        self._replace_weights(network)
        with _without_warnings():
            return peft.PeftModel.from_pretrained(network, str(self.saved(scratch)))

    def saved(self, scratch: Path) -> Path:
        """Writes its updates under today's names."""
        self.config.save_pretrained(str(folder := scratch / "adapter"))
        copies = {name: tensor.contiguous().clone() for name, tensor in self.updates.items()}
        save_file(copies, folder / "adapter_model.safetensors")
        return folder

    @torch.no_grad()
    def _replace_weights(self, network: Any) -> None:
        if not self.replacements:
            return
        table, head = network.get_input_embeddings(), network.get_output_embeddings()
        for name, tensor in self.replacements.items():
            is_by_token = network.get_submodule(name.rpartition(".")[0]) in (table, head)
            if is_by_token and len(tensor) != table.weight.shape[0]:
                self._resize(network, len(tensor))
                table, head = network.get_input_embeddings(), network.get_output_embeddings()
        written: set[int] = set()
        for name, tensor in self.replacements.items():
            parent, _, attribute = name.rpartition(".")
            module = network.get_submodule(parent)
            old = getattr(module, attribute)
            if old.shape != tensor.shape:
                raise self._does_not_fit(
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

    def _resize(self, network: Any, rows: int) -> None:
        """Training added tokens, so the table and the head must both come from the adapter."""
        ends = (network.get_input_embeddings().weight, network.get_output_embeddings().weight)
        tensors = network.state_dict(keep_vars=True)
        replaced = {id(tensors[name]) for name in self.replacements}
        self._refuse_lacking(
            [n for n, t in tensors.items() if id(t) in set(map(id, ends)) - replaced]
        )
        network.resize_token_embeddings(rows, mean_resizing=False)

    def _was_untied(self, module: str) -> bool:
        """PEFT trains a copy of each module in `modules_to_save`, which ends its tie."""
        is_listed = any(module.endswith(plain_name(name)) for name in self._saved_whole)
        return is_listed and not getattr(self.config, "ensure_weight_tying", False)

    def changes_nothing(self, base: Iterable[File]) -> bool:
        """A LoRA begins with one factor of each product at zero. `base` has the other weights."""

        def is_zero(name: str, tensor: Tensor) -> bool:
            other = self.updates.get(re.sub(r"(?<=_)[AB]\b", _other_factor, name), tensor)
            return not (tensor.any() and other.any())

        factors = {name: tensor for name, tensor in self.updates.items() if _FACTOR.search(name)}
        if not (self._is_lora and all(is_zero(*pair) for pair in factors.items())):
            return False
        whole = {name: tensor for name, tensor in self.updates.items() if ".lora_" not in name}
        whole |= self.replacements
        return not whole or are_copies(whole, tensors_in(base))

    def check_for_vllm(self, given: Mapping[str, Any]) -> None:
        """Refuses the adapters of which vLLM would apply only a part."""
        start = str(getattr(self.config, "init_lora_weights", ""))
        others = [
            name for name in self.updates if _ON_TOKENS.search(name) or not _FACTOR.search(name)
        ]
        lost = [*self.replacements, *others]
        if lost or start.startswith(_CHANGES_ITS_BASE):
            what = _listed(lost) if lost else f"its base model's weights, as {start} does"
            raise InputError(
                f"The adapter in {self._place} also changes {what}, which vLLM would ignore. Use "
                "the hf back ends, or merge the adapter first."
            )
        if variants := [name for name in _VARIANTS if getattr(self.config, name, None)]:
            raise InputError(
                f"The adapter in {self._place} sets {variants[0]}, a variant of LoRA that vLLM "
                "lacks. Use the hf back ends."
            )
        in_tower = any(map(_OUTSIDE_THE_LANGUAGE_MODEL.search, self.updates))
        if in_tower and not given.get("enable_tower_connector_lora"):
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
                "with target_parameters. Use the hf back ends, or merge the adapter first."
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


def _config_of(place: Place) -> Any:
    path = place.path(ADAPTER_CONFIG)
    try:
        with _without_warnings():
            config = peft.PeftConfig.from_pretrained(str(path.parent))
    except Exception as error:
        raise InputError(f"{path}: is no configuration of PEFT ({error}).") from None
    alphas = [
        getattr(config, "lora_alpha", 1),
        *(getattr(config, "alpha_pattern", None) or {}).values(),
    ]
    if not all(alphas):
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


@contextmanager
def _without_warnings() -> Iterator[None]:
    """PEFT warns of what has been checked here, and of settings that matter only in training."""
    with warnings.catch_warnings(action="ignore"):
        yield


def _layers_of(network: Any) -> list[str]:
    return [name for name, module in network.named_modules() if "weight" in module._parameters]


def _targeted(config: Any, layers: list[str]) -> set[str]:
    if not getattr(config, "target_modules", None):
        return set()
    found = ((name, check_target_module_exists(config, name)) for name in layers)
    return {name for name, match in found if match}


def _kind(layer: str) -> str:
    return re.sub(r"\d+", "#", layer)


def _last_part(layer: str) -> str:
    return layer.rpartition(".")[2]


def _other_factor(letter: re.Match[str]) -> str:
    return "B" if letter[0] == "A" else "A"


def _listed(names: Collection[str]) -> str:
    return first_few(sorted(names, key=natural), 3)
