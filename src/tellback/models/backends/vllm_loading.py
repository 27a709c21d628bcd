"""Starts a vLLM engine, and switches it from one checkpoint to the next."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from tenacity import retry, retry_if_not_result, stop_after_delay, wait_fixed

from tellback.models.backends.local import build_local_arguments
from tellback.models.backends.vllm_engine import VllmEngine
from tellback.models.backends.vllm_extension import WorkerExtension
from tellback.models.backends.vllm_sharing import EngineFeatures, read_engine_defaults
from tellback.models.checkpoint import layout
from tellback.models.checkpoint.places import Place
from tellback.models.checkpoint.pretrained import CheckpointFiles
from tellback.models.checkpoint.processors import link_processor
from tellback.models.checkpoint.sources import CheckpointChangedError, Sources
from tellback.models.checkpoint.tensors import read_tensors, strip_wrappers
from tellback.models.engine import Engine, free_device_memory
from tellback.models.loading import guard_loading
from tellback.models.model_class import find_model_class
from tellback.models.spec import ModelSpec
from tellback.utils.errors import InputError, RunError, TellbackError, excerpt, join_few

if TYPE_CHECKING:
    from tellback.models.checkpoint.adapters import Adapter

# torch.compile adds half a minute to a start and gained nothing on an H100. Decode graphs halve
# the time of small batches.
_NO_COMPILATION = {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}
_MODALITIES = ("image", "video", "audio")
_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # the values that max_lora_rank may have
# Below vLLM's default, to leave room for what a sleeping engine still holds on the GPU.
_GPU_SHARE_WITH_SLEEP_MODE = 0.9
_SECONDS_TO_DRAIN = 20


class VllmSlot:
    """Holds one engine, and the checkpoint that the engine is serving."""

    def __init__(self) -> None:
        """Starts without an engine, and creates a temporary folder for checkpoint files."""
        self._lm: Any = None  # the harness's model, around a vllm.LLM
        self._scratch = TemporaryDirectory()
        self._tensor_names: set[str] = set()  # of all the weights that have been loaded
        self._weights_id: object = None  # identifies the weights in the engine; None if unknown
        self._serving: tuple[str, VllmEngine] | None = None  # with the checkpoint's identity
        self._tokenizer: Any = None
        self._adapter_ids = count(1)

    def start(self, spec: ModelSpec, features: EngineFeatures) -> EngineFeatures:
        """Starts the engine on the checkpoint's weights. Returns the features that it has."""
        from vllm.platforms import current_platform

        can_sleep = current_platform.is_sleep_mode_available()
        if not can_sleep or spec.args.get("enable_sleep_mode") is False:
            features = replace(features, sleep_mode=False)
        with guard_loading(spec):
            CheckpointFiles(spec).check_weights(on_vllm=True, downloads=True)
            arguments = _add_defaults(build_local_arguments(spec), spec, features)
            arguments = _add_location(arguments, spec.sources, Path(self._scratch.name))
            if not _names_generation_config(spec):
                arguments["generation_config"] = _write_engine_defaults(
                    spec, Path(self._scratch.name)
                )
            # The harness would replace all of limit_mm_per_prompt with this limit.
            max_images = arguments.pop("max_images", None)
            self._lm = find_model_class(spec)(**arguments)
            if max_images is not None:
                self._lm.max_images = max_images
            self._tensor_names = _list_tensors(spec)
        self._weights_id = _identify_weights(spec)
        return features

    def switch(self, spec: ModelSpec) -> None:
        """Loads a compatible checkpoint's weights and adapter into the running vLLM engine.

        After an InputError or a CheckpointChangedError, the engine can still serve another
        checkpoint. Any other error means that the engine is at fault.
        """
        self._serving, lm = None, self._lm
        weights_before = self._weights_id
        try:
            with guard_loading(spec):
                self._load_checkpoint(spec)
        except CheckpointChangedError:
            if self._weights_id != weights_before:  # they were read while they were being rewritten
                self._weights_id = None
            raise
        defaults = (
            None
            if _names_generation_config(spec)
            else CheckpointFiles(spec).read_defaults().generation
        )
        engine = VllmEngine(lm, defaults)
        if self._tokenizer is None:  # a copy takes a second, and all these checkpoints share it
            self._tokenizer = engine.tokenizer
        engine.tokenizer = self._tokenizer
        self._serving = spec.identity, engine

    def engine(self, spec: ModelSpec) -> Engine:
        """Returns the running engine. Raises RunError if it does not serve this checkpoint."""
        if self._serving is None or self._serving[0] != spec.identity:
            raise RunError(f"The engine does not hold {spec.name}. Run the command again.")
        return self._serving[1]

    def sleep(self) -> None:
        """Puts vLLM to sleep, which frees the GPU and moves the weights to main memory."""
        self._lm.model.sleep(level=1)

    def wake_up(self) -> None:
        """Moves a sleeping engine's weights back to the GPU."""
        self._lm.model.wake_up()

    def release(self) -> None:
        """Drops the engine, frees its device memory, and deletes the temporary folder."""
        if self._serving is not None:
            self._serving[1].release()
        self._lm = self._serving = None
        free_device_memory()
        self._scratch.cleanup()

    def _load_checkpoint(self, spec: ModelSpec) -> None:
        """Swaps in a checkpoint's processor, weights and adapter, and clears vLLM's caches."""
        adapter = CheckpointFiles(spec).check_weights(on_vllm=True, downloads=True)
        _use_processor(self._lm, spec)
        with _wrap_engine_errors():
            self._reset_prefix_cache()  # which also waits for any aborted requests to end
            if self._weights_id != _identify_weights(spec):
                self._reload_weights(spec)
            self._reset_caches()
            self._lm.lora_request = self._add_adapter(adapter, spec) if adapter else None

    def _reload_weights(self, spec: ModelSpec) -> None:
        """Replaces the running engine's weights. Raises if the checkpoint lacks a tensor."""
        sources, names = spec.sources, _list_tensors(spec)
        # A reload only warns of a weight that it does not find, and keeps the old values.
        if missing := self._tensor_names - names:
            raise RunError(f"its files would not replace {join_few(sorted(missing), 3)}.")
        self._weights_id, self._tensor_names = None, names
        with TemporaryDirectory() as folder:
            # A reload forgets the revision, so a repository is given as links to its files.
            if sources.weights.commit or not _can_load_in_place(sources):
                sources.weights.link(sources.weight_files, Path(folder))
                path = folder
            else:
                path = sources.weights.name
            self._lm.model.collective_rpc("reload_weights", kwargs={"weights_path": path})
        self._lm.model.collective_rpc("refresh_tied_head")
        self._weights_id = _identify_weights(spec)

    @retry(
        retry=retry_if_not_result(bool),
        stop=stop_after_delay(_SECONDS_TO_DRAIN),
        wait=wait_fixed(0.1),
    )
    def _reset_prefix_cache(self) -> bool:
        """Resets vLLM's prefix cache, and retries while any request still holds a part of it."""
        return bool(self._lm.model.reset_prefix_cache())

    def _reset_caches(self) -> None:
        self._reset_prefix_cache()
        self._lm.model.reset_mm_cache()
        self._lm.model.llm_engine.reset_encoder_cache()

    def _add_adapter(self, adapter: "Adapter", spec: ModelSpec) -> Any:
        """Loads an adapter under a new id, and returns the LoRARequest that selects it."""
        from vllm.lora.request import LoRARequest

        model, adapter_id = self._lm.model, next(self._adapter_ids)
        adapter.remove_patterns()
        folder = adapter.save(Path(self._scratch.name))  # in place of the last adapter's files
        request = LoRARequest(f"adapter-{adapter_id}", adapter_id, str(folder))
        model.llm_engine.add_lora(request)
        by_worker = model.collective_rpc("list_skipped_lora_layers", args=(adapter_id,))
        # With pipeline parallelism, each worker has only some of the layers.
        if skipped := set.intersection(*map(set, by_worker)):
            raise InputError(
                f"The adapter in {spec.sources.adapter} also changes "
                f"{join_few(sorted(skipped), 3)}, which vLLM would ignore for this model. Use the "
                "hf backends, or merge the adapter first."
            )
        return request


@contextmanager
def _wrap_engine_errors() -> Iterator[None]:
    """Converts unexpected exceptions to RunError, which marks the engine as the cause."""
    try:
        yield
    except TellbackError:
        raise
    except Exception as error:
        raise RunError(f"vLLM failed ({type(error).__name__}: {excerpt(error, 400)}).") from error


def _add_defaults(
    user_args: dict[str, Any], spec: ModelSpec, features: EngineFeatures
) -> dict[str, Any]:
    """Returns the user's arguments for the harness's vLLM model, with tellback's defaults added."""
    limits = {modality: 0 for modality in _MODALITIES if modality not in features.modalities}
    if "max_images" in user_args and "image" in features.modalities:
        limits["image"] = user_args["max_images"]
    # vLLM would take Mistral's own tokenizer where it can, which has no chat template.
    defaults: dict[str, Any] = {"tokenizer_mode": "hf", "limit_mm_per_prompt": limits}
    if not (user_args.get("enforce_eager") or "optimization_level" in user_args):
        defaults["compilation_config"] = dict(_NO_COMPILATION)
    if features.sleep_mode:
        defaults["enable_sleep_mode"] = True
        defaults["gpu_memory_utilization"] = _GPU_SHARE_WITH_SLEEP_MODE
    fixed: dict[str, Any] = {
        "data_parallel_size": 1,  # each engine has a process of its own
        "worker_extension_cls": f"{WorkerExtension.__module__}.{WorkerExtension.__name__}",
    }
    if rank := features.lora_rank:
        defaults["max_lora_rank"] = next((step for step in _LORA_RANKS if step >= rank), rank)
        fixed["enable_lora"] = True
    if spec.processor_args:
        fixed["mm_processor_kwargs"] = {
            **user_args.get("mm_processor_kwargs", {}),
            **spec.processor_args,
        }
    for name in ("max_model_len", "max_length"):
        if user_args.get(name) == "auto":  # the harness takes only vLLM's number for it
            fixed[name] = -1
    return defaults | user_args | fixed


def _add_location(user_args: dict[str, Any], sources: Sources, scratch: Path) -> dict[str, Any]:
    """Returns the arguments with the location of the weights and the processor added."""
    weights = sources.weights
    if not _can_load_in_place(sources):
        weights.link([*sources.weight_files, *weights.match_files(*layout.MODEL_SETTINGS)], scratch)
        link_processor(sources, scratch)
        weights = Place.from_folder(scratch)
    elif "params.json" in weights.files and sources.weight_files:  # Mistral's own format too
        user_args = {"config_format": "hf", "load_format": "hf"} | user_args
    location = {"pretrained": weights.name, "revision": weights.commit}
    return {"tokenizer_revision": weights.commit} | user_args | location


def _names_generation_config(spec: ModelSpec) -> bool:
    """Returns whether the user gives vLLM a folder of generation defaults to use instead."""
    return spec.args.get("generation_config", "auto") not in ("auto", "vllm")


def _write_engine_defaults(spec: ModelSpec, scratch: Path) -> str:
    """Returns a folder with only those generation defaults that the engine must hold. Otherwise it
    would apply the first checkpoint's end tokens to all the others."""
    (folder := scratch / "defaults").mkdir()
    (folder / "generation_config.json").write_text(json.dumps(read_engine_defaults(spec)))
    return str(folder)


def _can_load_in_place(sources: Sources) -> bool:
    """Returns whether vLLM can be given the weights' location as it is. vLLM takes the processor
    from there too, and loads every weight file in a local folder."""
    weights = sources.weights
    others = {name for name in layout.list_weight_files(weights) if "/" not in name}
    others -= set(sources.weight_files)
    is_together = {sources.processor or weights, sources.tokenizer} == {weights}
    return is_together and not weights.subfolder and bool(weights.commit or not others)


def _use_processor(lm: Any, spec: ModelSpec) -> None:
    """Gives the harness's model the checkpoint's own processor, with its chat template."""
    checkpoint = CheckpointFiles(spec)
    if checkpoint.is_vlm:
        lm.processor = checkpoint.read_defaults().chat.processor
    elif spec.args.get("add_bos_token") is None:
        lm.tokenizer = checkpoint.read_defaults().chat.processor
    else:
        lm.tokenizer = checkpoint.load_processor({"add_bos_token": spec.args["add_bos_token"]})


def _identify_weights(spec: ModelSpec) -> object:
    """Returns a value that is equal for equal weights, whatever adapter is applied to them.
    A commit on the hub can hold several models, in different subfolders."""
    return spec.revisions["pretrained"], spec.sources.weights.subfolder, spec.sources.weight_files


def _list_tensors(spec: ModelSpec) -> set[str]:
    """Returns the names of the stored tensors. Only some trainers store a copy of a tied head."""
    weights, config = spec.sources.weights, CheckpointFiles(spec).load_config()
    files = weights.get_files(n for n in spec.sources.weight_files if not n.endswith(".gguf"))
    names = set(map(strip_wrappers, read_tensors(files, "meta")))
    if any(getattr(c, "tie_word_embeddings", False) for c in (config, config.get_text_config())):
        names.discard("lm_head.weight")
    return names
