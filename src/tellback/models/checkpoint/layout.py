"""What each file in a checkpoint's folder is, as far as its name and its neighbours tell."""

import re
from collections.abc import Collection, Mapping
from fnmatch import fnmatch
from pathlib import PurePosixPath
from typing import Any

from tellback.models.checkpoint.places import ADAPTER_CONFIG, CONFIG, TOKENIZER_CONFIG, Place
from tellback.utils.errors import InputError, first_few

PROCESSOR_FILES = ("*processor_config.json",)
TOKENIZER_FILES = ("tokenizer.json", "vocab.*", "*.model", "tekken.json", "*.tiktoken", "*.gguf")
TOKENIZER_SETTINGS = (
    TOKENIZER_CONFIG,
    "special_tokens_map.json",
    "added_tokens.json",
    "merges.txt",
)
QUANTIZATION_SETTINGS = ("*quant*_config.json",)
MODEL_SETTINGS = (CONFIG, "generation_config.json", *QUANTIZATION_SETTINGS)
CODE = ("configuration_*.py", "modeling_*.py", "*processing_*.py", "tokenization_*.py")
_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".distcp", ".npz")
_ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
# What was trained in full beside an adapter, as LLaVA, Qwen-VL's fine-tuners and ms-swift save it.
_BESIDE_AN_ADAPTER = ("non_lora_trainables.bin", "non_lora_state_dict.bin", "vit.safetensors")
# What a trainer needs only to go on, and a head that does not write text.
_OF_TRAINING = re.compile(
    r"(?:optim(?:izer)?|(?:lr_)?scheduler|rng_state|random_states|scaler|sampler|dataloader"
    r"|training_args|extra_state|pytorch_model_fsdp|value_head)(?![a-z]).*|data\.pt"
)
_OTHER_FORMAT = re.compile(r"original|onnx|coreml|metal|openvino.*|consolidated\..*")
_STEP = re.compile(r"(?:checkpoint|ckpt|global_step|step|epoch|iter)\W?_?\d.*")
# TRL's and LLaMA-Factory's frozen copies, and PiSSA's adapter before training or after conversion.
_OTHER_ADAPTER = re.compile(r"ref|reference|reward|pissa_\w+|initial_model|converted|best|last")
_HOW_TO_JOIN = {
    r"model_world_size_|dist_ckpt/": "verl's shards. Join them with `python -m verl.model_merger`",
    r"_model_states\.pt": "DeepSpeed's shards. Join them with its zero_to_fp32.py",
    r"\.distcp": "FSDP's shards. Join them with `accelerate merge-weights`",
}


def model_files(place: Place, args: Mapping[str, Any]) -> list[str]:
    """The files of a whole model that transformers would choose, with the index of any shards."""
    if args.get("gguf_file"):
        return [str(args["gguf_file"])]
    if CONFIG not in place.files:
        return []
    variant = f".{args['variant']}" if args.get("variant") else ""
    formats = [("model", ".safetensors"), ("pytorch_model", ".bin")]
    names = [place.settings(CONFIG).get("transformers_weights")]
    for stem, suffix in formats[args.get("use_safetensors") is False :]:
        names += [f"{stem}{variant}{suffix}", f"{stem}{suffix}.index{variant}.json"]
    ignored = str(args.get("ignore_weights") or "")
    present = (name for name in names if name in place.files and not is_ignored(name, ignored))
    if (first := next(present, None)) is None:
        return []
    shards = place.settings(first).get("weight_map", {}) if first.endswith(".json") else {}
    return [first, *sorted(set(shards.values()))]


def adapter_files(place: Place) -> list[str]:
    """The adapter's weights, and then what was trained with it. Empty if it has no adapter."""
    own = next((name for name in _ADAPTER_WEIGHTS if name in place.files), None)
    has_one = own and ADAPTER_CONFIG in place.files
    return [str(own), *place.matching(*_BESIDE_AN_ADAPTER)] if has_one else []


def adapters_in(place: Place, ignored: str) -> list[str]:
    """Lists the folders of a checkpoint that hold an adapter, leaving out saved training steps.
    The checkpoint's own folder is listed as the empty string."""
    files = (PurePosixPath(file) for file in place.files if not is_ignored(file, ignored))
    folders = {file.parent.parts for file in files if file.name in _ADAPTER_WEIGHTS}
    named = ("/".join(parts) for parts in folders if not any(map(_STEP.fullmatch, parts)))
    return sorted(name for name in named if f"{name}/{ADAPTER_CONFIG}".lstrip("/") in place.files)


def is_ignored(name: str, patterns: str) -> bool:
    """Whether the argument `ignore_weights` names this file or tensor, or a folder above it."""
    listed = (pattern.strip().rstrip("/") for pattern in patterns.split("|"))
    return any(fnmatch(name, pattern) or fnmatch(name, f"{pattern}/*") for pattern in listed)


def is_of_a_whole_model(file: str) -> bool:
    return re.fullmatch(r"(?:pytorch_)?model(?:-\d+-of-\d+)?\.\w+", file) is not None


def weight_files(place: Place) -> list[str]:
    return [file for file in place.files if file.endswith(_WEIGHT_SUFFIXES)]


def unexplained(place: Place, loaded: Collection[str], family: object, ignored: str) -> list[str]:
    """Its files of weights that are not loaded, and that no name shows to be something else."""

    def is_another_checkpoint(folder: str) -> bool:
        # A vision tower in a folder of its own has a configuration too, but of another family.
        is_whole = place.settings(f"{folder}/{CONFIG}").get("model_type", "") == family
        is_adapter = f"{folder}/{ADAPTER_CONFIG}" in place.files
        return is_whole or (is_adapter and not adapter_files(place))

    def is_explained(file: PurePosixPath) -> bool:
        kinds = (_OF_TRAINING, _OTHER_FORMAT)
        folders = (_STEP, _OTHER_ADAPTER)
        return (
            any(kind.fullmatch(part) for kind in kinds for part in file.parts)
            or any(kind.fullmatch(part) for kind in folders for part in file.parent.parts)
            or any(is_another_checkpoint(str(folder)) for folder in file.parents[:-1])
        )

    unloaded = (f for f in weight_files(place) if f not in loaded and not is_ignored(f, ignored))
    return [file for file in unloaded if not is_explained(PurePosixPath(file))]


def holds_no_model(place: Place, named: str) -> InputError:
    """Says what a folder has in place of a model or an adapter."""
    files = weight_files(place)
    for pattern, advice in _HOW_TO_JOIN.items():
        if found := next((f for f in files if re.search(pattern, f) and f.count("/") < 2), None):
            return InputError(f"{named} has no whole model, but {found} is one of {advice}.")
    if any(file.startswith("checkpoint-") for file in place.files):
        return InputError(
            f"{named} holds checkpoints, and is not one itself. Name one of them, or all with "
            f"{named}/checkpoint-*."
        )
    has = f"it has only {first_few(files, 3)}" if files else "it has no file of weights"
    return InputError(
        f"{named} is not a model: {has}. Name a folder with {CONFIG} and model.safetensors or its "
        f"shards, or with {ADAPTER_CONFIG} and {_ADAPTER_WEIGHTS[0]}."
    )
