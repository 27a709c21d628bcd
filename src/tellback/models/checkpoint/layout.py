"""Classifies the files in a checkpoint's folder by their names."""

import re
from collections.abc import Collection, Mapping
from fnmatch import fnmatch
from pathlib import PurePosixPath
from typing import Any

from tellback.models.checkpoint.places import ADAPTER_CONFIG, CONFIG, TOKENIZER_CONFIG, Place
from tellback.utils.errors import InputError, join_few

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
_TRAINED_WITH_ADAPTER = ("non_lora_trainables.bin", "non_lora_state_dict.bin", "vit.safetensors")
# What a trainer needs only to go on, and a head that does not write text.
_TRAINING_STATE = re.compile(
    r"(?:optim(?:izer)?|(?:lr_)?scheduler|rng_state|random_states|scaler|sampler|dataloader"
    r"|training_args|extra_state|pytorch_model_fsdp|value_head)(?![a-z]).*|data\.pt"
)
_OTHER_FORMAT = re.compile(r"original|onnx|coreml|metal|openvino.*|consolidated\..*")
_STEP = re.compile(r"(?:checkpoint|ckpt|global_step|step|epoch|iter)\W?_?\d.*")
# TRL's and LLaMA-Factory's frozen copies, and PiSSA's adapter before training or after conversion.
_OTHER_ADAPTER = re.compile(r"ref|reference|reward|pissa_\w+|initial_model|converted|best|last")
_SHARD_ADVICE = {
    r"model_world_size_|dist_ckpt/": "verl's shards. Join them with `python -m verl.model_merger`",
    r"_model_states\.pt": "DeepSpeed's shards. Join them with its zero_to_fp32.py",
    r"\.distcp": "FSDP's shards. Join them with `accelerate merge-weights`",
}


def list_model_files(place: Place, args: Mapping[str, Any]) -> list[str]:
    """Returns the weight files that transformers would load, after the index of any shards."""
    if args.get("gguf_file"):
        return [str(args["gguf_file"])]
    if CONFIG not in place.files:
        return []
    variant = f".{args['variant']}" if args.get("variant") else ""
    formats = [("pytorch_model", ".bin")]
    if args.get("use_safetensors") is not False:
        formats.insert(0, ("model", ".safetensors"))
    names = [place.read_json(CONFIG).get("transformers_weights")]
    for stem, suffix in formats:
        names += [f"{stem}{variant}{suffix}", f"{stem}{suffix}.index{variant}.json"]
    ignored = str(args.get("ignore_weights") or "")
    present = (name for name in names if name in place.files and not is_ignored(name, ignored))
    if (first := next(present, None)) is None:
        return []
    shards = place.read_json(first).get("weight_map", {}) if first.endswith(".json") else {}
    return [first, *sorted(set(shards.values()))]


def list_adapter_files(place: Place) -> list[str]:
    """Returns an adapter's weight file and then the files trained with it. Empty without one."""
    main_file = next((name for name in _ADAPTER_WEIGHTS if name in place.files), None)
    has_adapter = main_file and ADAPTER_CONFIG in place.files
    return [str(main_file), *place.match_files(*_TRAINED_WITH_ADAPTER)] if has_adapter else []


def list_adapter_folders(place: Place, ignored: str) -> list[str]:
    """Lists the folders of a checkpoint that hold an adapter, leaving out saved training steps.
    The checkpoint's own folder is listed as the empty string."""
    files = (PurePosixPath(file) for file in place.files if not is_ignored(file, ignored))
    folders = {file.parent.parts for file in files if file.name in _ADAPTER_WEIGHTS}
    named = ("/".join(parts) for parts in folders if not any(map(_STEP.fullmatch, parts)))
    return sorted(name for name in named if f"{name}/{ADAPTER_CONFIG}".lstrip("/") in place.files)


def is_ignored(name: str, patterns: str) -> bool:
    """Returns whether a pattern of `ignore_weights` matches a file, a tensor or a parent folder."""
    listed = (pattern.strip().rstrip("/") for pattern in patterns.split("|"))
    return any(fnmatch(name, pattern) or fnmatch(name, f"{pattern}/*") for pattern in listed)


def is_full_model_file(file: str) -> bool:
    """Returns whether a file is named like a whole model's weights, or a shard of them."""
    return re.fullmatch(r"(?:pytorch_)?model(?:-\d+-of-\d+)?\.\w+", file) is not None


def list_weight_files(place: Place) -> list[str]:
    return [file for file in place.files if file.endswith(_WEIGHT_SUFFIXES)]


def list_unexplained_files(
    place: Place, loaded: Collection[str], family: object, ignored: str
) -> list[str]:
    """Returns the weight files that are not loaded, and are not training state, another format or
    another checkpoint. `family` is the model's `model_type`."""

    def is_another_checkpoint(folder: str) -> bool:
        """Returns whether a subfolder holds a separate model of this family, or an adapter."""
        # A vision tower in a folder of its own has a configuration too, but of another family.
        is_whole = place.read_json(f"{folder}/{CONFIG}").get("model_type", "") == family
        is_adapter = f"{folder}/{ADAPTER_CONFIG}" in place.files
        return is_whole or (is_adapter and not list_adapter_files(place))

    def is_explained(file: PurePosixPath) -> bool:
        """Returns whether a weight file is training state, another format or checkpoint."""
        kinds = (_TRAINING_STATE, _OTHER_FORMAT)
        folders = (_STEP, _OTHER_ADAPTER)
        return (
            any(kind.fullmatch(part) for kind in kinds for part in file.parts)
            or any(kind.fullmatch(part) for kind in folders for part in file.parent.parts)
            or any(is_another_checkpoint(str(folder)) for folder in file.parents[:-1])
        )

    unloaded = (file for file in list_weight_files(place) if file not in loaded)
    return [f for f in unloaded if not (is_ignored(f, ignored) or is_explained(PurePosixPath(f)))]


def no_model_error(place: Place, named: str) -> InputError:
    """Returns the error for a folder without a model, which says what it holds instead."""
    files = list_weight_files(place)
    for pattern, advice in _SHARD_ADVICE.items():
        if shard := next((f for f in files if re.search(pattern, f) and f.count("/") < 2), None):
            return InputError(f"{named} has no whole model, but {shard} is one of {advice}.")
    if any(file.startswith("checkpoint-") for file in place.files):
        return InputError(
            f"{named} holds checkpoints, and is not one itself. Name one of them, or all with "
            f"{named}/checkpoint-*."
        )
    contents = f"it has only {join_few(files, 3)}" if files else "it has no file of weights"
    return InputError(
        f"{named} is not a model: {contents}. Name a folder with {CONFIG} and model.safetensors "
        f"or its shards, or with {ADAPTER_CONFIG} and {_ADAPTER_WEIGHTS[0]}."
    )
