import json
import os
import signal
from copy import deepcopy
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from pkgutil import resolve_name
from types import SimpleNamespace

import psutil
import torch
import transformers

from vllm.exceptions import VLLMValidationError
from vllm.platforms import current_platform

_LOG = "VLLM_STAND_IN_LOG"


def _log(event, **facts):
    with Path(os.environ[_LOG]).open("a") as log:
        log.write(json.dumps({"event": event, "pid": os.getpid(), **facts}) + "\n")


def _fails(step):
    """A test names the steps that fail in VLLM_STAND_IN_FAILS."""
    return step in os.environ.get("VLLM_STAND_IN_FAILS", "").split(",")


def _take_gpus(share):
    """Raises unless the engines that are awake, in any process, leave this share of each GPU."""
    gpus = set(os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")) - {""}
    rows = map(json.loads, Path(os.environ[_LOG]).read_text().splitlines())
    held = {row["pid"]: row for row in rows if row["event"] == "memory"}
    others = [row for pid, row in held.items() if pid != os.getpid() and psutil.pid_exists(pid)]
    if share and share + sum(row["share"] for row in others if gpus & set(row["gpus"])) > 1:
        raise ValueError("Free memory on device is less than the engine's budget.")
    _log("memory", gpus=sorted(gpus), share=share)


def _shown(image=None, video=None):
    if video is None:
        return {"images": [image]}
    ((frames, metadata),) = video
    known = {name: value for name, value in metadata.items() if name != "do_sample_frames"}
    return {"videos": [[frames]], "video_metadata": [[known]]}


@dataclass(kw_only=True)
class EngineArgs:
    model: str
    revision: str | None = None
    dtype: str = "auto"
    tokenizer: str | None = None
    tokenizer_mode: str = "auto"
    tokenizer_revision: str | None = None
    trust_remote_code: bool = False
    tensor_parallel_size: int = 1
    max_model_len: int | None = None
    max_num_seqs: int | None = None
    quantization: str | None = None
    seed: int = 0
    enable_lora: bool = False
    max_lora_rank: int = 16
    enforce_eager: bool = False
    enable_tower_connector_lora: bool = False
    enable_sleep_mode: bool = False
    compilation_config: dict | None = None
    limit_mm_per_prompt: dict | None = None
    worker_extension_cls: str = ""
    generation_config: str = "auto"
    gpu_memory_utilization: float | None = None
    mm_processor_kwargs: dict | None = None


@dataclass(kw_only=True)
class SamplingParams:
    temperature: float = 1.0
    max_tokens: int = 16
    min_tokens: int = 0
    top_k: int = 0
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    seed: int | None = None
    logprobs: int | None = None
    stop: list | None = None
    stop_token_ids: list | None = None
    ignore_eos: bool = False
    detokenize: bool = True
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True

    def __post_init__(self):
        if self.stop and not self.detokenize:
            raise VLLMValidationError("Stop strings need detokenize=True.")


class LLM:
    def __init__(self, model, **kwargs):
        self.llm_engine = LLMEngine(EngineArgs(model=model, **kwargs))
        self.model_config = self.llm_engine.model_config
        self._numbers = count()

    def enqueue(self, prompts, sampling_params=None, lora_request=None, *, use_tqdm=True):
        if not isinstance(sampling_params, list):
            sampling_params = [sampling_params] * len(prompts)
        names = [str(next(self._numbers)) for _ in prompts]
        for name, prompt, sampling in zip(names, prompts, sampling_params, strict=True):
            self.llm_engine._add(name, prompt, sampling, lora_request)
        return [f"{name}-5f3a9c1e" for name in names]  # outputs carry only the first part

    def generate(self, prompts, sampling_params=None, *, use_tqdm=True, lora_request=None):
        self.enqueue(prompts, sampling_params, lora_request)
        outputs = [output for _ in prompts for output in self.llm_engine.step() if output.finished]
        return sorted(outputs, key=lambda output: int(output.request_id))

    def collective_rpc(self, method, timeout=None, args=(), kwargs=None):
        return [getattr(self.llm_engine._worker, method)(*args, **kwargs or {})]

    def reset_prefix_cache(self):
        engine = self.llm_engine
        if not engine._queue:
            engine._prefix_cache.clear()
        return not engine._queue

    def reset_mm_cache(self):
        self.llm_engine._media_cache.clear()

    def sleep(self, level=1):
        assert (level, self.llm_engine._args.enable_sleep_mode) == (1, True)
        _log("slept")
        _take_gpus(0)
        self.llm_engine._is_asleep = True

    def wake_up(self):
        if _fails("wake_up"):
            raise RuntimeError("CUDA Error: out of memory")
        _take_gpus(self.llm_engine._args.gpu_memory_utilization or 1)
        self.llm_engine._is_asleep = False


class Worker:
    """Holds the weights and the adapters."""

    def __init__(self, kind, args):
        self._kind, self._args = kind, args
        self.network = kind.from_pretrained(args.model, dtype=args.dtype, use_kernels=False)
        self.adapters = {}  # a copy of the network with each adapter, by the adapter's id
        layers = [name for name, _ in self.network.named_modules()]
        manager = SimpleNamespace(
            modules=dict.fromkeys(name for name in layers if self._takes_lora(name)),
            get_adapter=lambda number: self.adapters[number],
        )
        model = SimpleNamespace(lora_manager=manager, named_modules=self.network.named_modules)
        self.model_runner = SimpleNamespace(get_model=lambda: model)

    def _takes_lora(self, layer):
        """It stands for a family whose vision tower takes no LoRA, whatever the arguments say."""
        return not any(word in layer for word in ("visual", "vision", "lm_head", "embed_tokens"))

    def reload_weights(self, weights_path):
        if _fails("reload_weights"):
            raise NotImplementedError("Model reloading with this format")
        _log("reloaded", siblings=[child.pid for child in psutil.Process().parent().children()])
        config = self.network.config
        new, found = self._kind.from_pretrained(
            weights_path, config=config, output_loading_info=True, use_kernels=False
        )
        stored = {k: v for k, v in new.state_dict().items() if k not in found["missing_keys"]}
        self.network.load_state_dict(stored, strict=False)

    def add_lora(self, request):
        from peft import PeftModel

        assert self._args.enable_lora
        if request.lora_int_id in self.adapters:  # an id is never loaded twice
            return
        network = PeftModel.from_pretrained(deepcopy(self.network), request.lora_path)
        layers = {n: m for n, m in network.base_model.model.named_modules() if hasattr(m, "lora_A")}
        for name, layer in layers.items():
            assert layer.r["default"] <= self._args.max_lora_rank
            layer.enable_adapters(self._takes_lora(name))
        self.adapters[request.lora_int_id] = SimpleNamespace(network=network, loras=layers)


class LLMEngine:
    def __init__(self, args):
        os.write(1, b"INFO [core.py] Starting an engine\n")
        _log("built", gpus=os.environ.get("CUDA_VISIBLE_DEVICES"), **vars(args))
        if args.enable_sleep_mode and not current_platform.is_sleep_mode_available():
            raise ValueError("Sleep mode is not supported on current platform.")
        if args.enable_lora and _fails("enable_lora"):
            raise ValueError("This model does not support LoRA yet.")
        _take_gpus(args.gpu_memory_utilization or 1)
        config = transformers.AutoConfig.from_pretrained(args.model)
        sees = hasattr(config, "vision_config")
        kind = (
            transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
        )
        self._args, self._queue, self._is_asleep = args, {}, False
        self._prefix_cache, self._media_cache, self._encoder_cache = {}, set(), set()
        extensions = [resolve_name(args.worker_extension_cls)] if args.worker_extension_cls else []
        self._worker = type("Worker", (Worker, *extensions), {})(kind, args)
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(args.tokenizer or args.model)
        if sees:
            settings = args.mm_processor_kwargs or {}
            self._processor = transformers.AutoProcessor.from_pretrained(args.model, **settings)
        defaults = self._worker.network.generation_config
        if args.generation_config not in ("auto", "vllm"):
            defaults = transformers.GenerationConfig.from_pretrained(args.generation_config)
        self._worker.network.generation_config = transformers.GenerationConfig()
        named = [] if defaults.eos_token_id is None else defaults.eos_token_id
        self._end_tokens = [self._tokenizer.eos_token_id, *torch.tensor(named).flatten().tolist()]
        length = config.get_text_config().max_position_embeddings
        self.model_config = SimpleNamespace(
            max_model_len=length if args.max_model_len in (None, -1) else args.max_model_len,
            try_get_generation_config=defaults.to_diff_dict,
        )
        scheduler = SimpleNamespace(max_num_seqs=args.max_num_seqs or 256)
        self.vllm_config = SimpleNamespace(scheduler_config=scheduler)

    def add_lora(self, lora_request):
        self._worker.add_lora(lora_request)

    def reset_encoder_cache(self):
        self._encoder_cache.clear()

    def _add(self, name, prompt, sampling, lora):
        assert not self._is_asleep
        assert prompt.keys() <= {
            "prompt",
            "prompt_token_ids",
            "multi_modal_data",
            "mm_processor_kwargs",
        }
        assert ("prompt" in prompt) != ("prompt_token_ids" in prompt)
        if media := prompt.get("multi_modal_data"):
            if any((self._args.limit_mm_per_prompt or {}).get(kind) == 0 for kind in media):
                raise VLLMValidationError("At most 0 of these may be provided in one prompt.")
            inputs = self._processor(
                text=[prompt.get("prompt") or self._tokenizer.decode(prompt["prompt_token_ids"])],
                **_shown(**media) | prompt.get("mm_processor_kwargs", {}),
                add_special_tokens="prompt" in prompt,
                return_tensors="pt",
            )
        else:
            ids = prompt.get("prompt_token_ids") or self._tokenizer.encode(prompt["prompt"])
            inputs = {"input_ids": torch.tensor([ids])}
        if inputs["input_ids"].shape[1] >= self.model_config.max_model_len:
            raise VLLMValidationError("The prompt is longer than the maximum model length.")
        network = self._worker.network
        if lora is not None:
            self._worker.add_lora(lora)
            network = self._worker.adapters[lora.lora_int_id].network
        content = hash(tuple(tensor.numpy().tobytes() for tensor in inputs.values()))
        if media:
            self._encode(content)
        self._queue[name] = (network, inputs, sampling, (content, lora and lora.lora_name))

    def _encode(self, content):
        """Features that were encoded before a reload are lost, which kills the real engine too."""
        weights = self._worker.network.get_output_embeddings().weight._version
        for cache in (self._media_cache, self._encoder_cache):
            if any(known == content and then != weights for known, then in cache):
                raise RuntimeError("Encoder cache miss")
            cache.add((content, weights))

    def step(self):
        """Finishes the newest of the running requests, so outputs come out of order."""
        if _fails("killed"):  # as for lack of memory, beside the engine core that vLLM has forked
            if os.fork():
                os.kill(os.getpid(), signal.SIGKILL)
            signal.pause()
        running = list(self._queue)[: self.vllm_config.scheduler_config.max_num_seqs]
        _log("step", queued=len(self._queue))
        under_way = [SimpleNamespace(request_id=name, finished=False) for name in running[:-1]]
        return [*under_way, self._finish(running[-1], *self._queue.pop(running[-1]))]

    def abort_request(self, request_ids):
        for name in request_ids:
            del self._queue[name]

    def _finish(self, name, network, inputs, sampling, cache_key):
        sampled = {"temperature": sampling.temperature, "top_k": sampling.top_k}
        if sampling.seed is not None:
            torch.manual_seed(sampling.seed)
        prompt = inputs["input_ids"][0].tolist()
        ends = [
            *(sampling.stop_token_ids or []),
            *([] if sampling.ignore_eos else self._end_tokens),
        ]
        # A prompt that is in the prefix cache is answered by the weights that put it there.
        if cache_key not in self._prefix_cache:
            self._prefix_cache[cache_key] = deepcopy(network)
        output = self._prefix_cache[cache_key].generate(
            **inputs,
            max_new_tokens=sampling.max_tokens,
            min_new_tokens=sampling.min_tokens,
            eos_token_id=ends,
            pad_token_id=self._tokenizer.pad_token_id,
            repetition_penalty=sampling.repetition_penalty,
            **sampled | {"do_sample": True} if sampling.temperature else {},
            output_logits=True,
            return_dict_in_generate=True,
        )
        tokens, logprobs = output.sequences[0, len(prompt) :].tolist(), []
        for token, logits in zip(tokens, output.logits, strict=True):
            each = logits[0].log_softmax(0)
            listed = [token, *each.topk(sampling.logprobs or 0).indices.tolist()]
            logprobs.append({at: SimpleNamespace(logprob=float(each[at])) for at in listed})
        has_ended = tokens[-1] in ends
        text = self._tokenizer.decode(
            tokens[: -1 if has_ended else None], skip_special_tokens=sampling.skip_special_tokens
        )
        made = SimpleNamespace(
            token_ids=tokens,
            logprobs=None if sampling.logprobs is None else logprobs,
            text=text if sampling.detokenize else "",
            finish_reason="stop" if has_ended else "length",
        )
        return SimpleNamespace(
            request_id=name, finished=True, prompt_token_ids=prompt, outputs=[made]
        )
