"""LoRA and other PEFT adapters, checked so that none is silently ignored."""

import re
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tellback.models.checkpoint.sources import ADAPTER_CONFIG
from tellback.utils.errors import InputError
from tellback.utils.files.text import read_json
from tellback.utils.secrets import revealed

if TYPE_CHECKING:
    from tellback.models.spec import ModelSpec

_VLLM_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
_OUTSIDE_THE_LANGUAGE_MODEL = re.compile(r"vision|visual|connector|projector|merger")


def adapter_folder(spec: "ModelSpec") -> Path | None:
    if spec.in_memory or (name := spec.sources.adapter) is None:
        return None
    if Path(name).exists():
        return Path(name) / str(spec.args.get("subfolder", ""))
    from huggingface_hub import snapshot_download

    commit = next(
        spec.revisions[k] for k in ("peft", "lora_local_path", "pretrained") if k in spec.revisions
    )
    access = {key: revealed(spec.args[key]) for key in ("token", "cache_dir") if key in spec.args}
    return Path(snapshot_download(name, revision=commit, allow_patterns="adapter_*", **access))


def with_adapter(network: Any, folder: Path, vocabulary: int) -> Any:
    """The harness would always resize the embeddings to the tokenizer, which many exceed."""
    from peft import PeftModel

    rows = network.get_input_embeddings().num_embeddings
    saved = [
        s[0]
        for name, s in _shapes(folder).items()
        if re.search(r"embed_tokens\.(base_layer\.)?weight", name)
    ]
    if (wanted := saved[0] if saved else max(rows, vocabulary)) != rows:
        network.resize_token_embeddings(wanted)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message="Found missing adapter keys")
        try:
            return PeftModel.from_pretrained(network, str(folder))
        except UserWarning:
            raise InputError(
                f"The adapter in {folder} does not fit this base model, so the base model would "
                "answer without it. Name the model that it was trained on: "
                "pretrained=BASE,peft=FOLDER."
            ) from None


def vllm_arguments(folder: Path, given: dict[str, Any]) -> dict[str, Any]:
    settings = read_json(folder / ADAPTER_CONFIG)
    in_tower = any(map(_OUTSIDE_THE_LANGUAGE_MODEL.search, _shapes(folder)))
    if in_tower and not given.get("enable_tower_connector_lora"):
        raise InputError(
            f"The adapter in {folder} also changes the vision tower or its connector, which vLLM "
            "would ignore. Use --model hf-multimodal, or add enable_tower_connector_lora=True to "
            "--model_args if vLLM supports that for this model."
        )
    rank = max([settings.get("r", 0), *(settings.get("rank_pattern") or {}).values()])
    fitting = next((allowed for allowed in _VLLM_RANKS if allowed >= rank), rank)
    return {"lora_local_path": str(folder), "max_lora_rank": given.get("max_lora_rank", fitting)}


def _shapes(folder: Path) -> dict[str, list[int]]:
    if not (file := folder / "adapter_model.safetensors").exists():
        return {}
    from safetensors import safe_open

    with safe_open(file, "numpy") as tensors:
        return {name: tensors.get_slice(name).get_shape() for name in list(tensors.keys())}
