import json
import os
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import torch
import transformers

from vllm.exceptions import VLLMValidationError


def _log(event, **facts):
    with Path(os.environ["VLLM_STAND_IN_LOG"]).open("a") as log:
        log.write(json.dumps({"event": event, "pid": os.getpid(), **facts}) + "\n")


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
    gpu_memory_utilization: float = 0.92
    mm_processor_kwargs: dict | None = None


@dataclass(kw_only=True)
class SamplingParams:
    temperature: float = 1.0
    max_tokens: int = 16
    top_k: int = 0
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    seed: int | None = None
    logprobs: int | None = None
    stop: list | None = None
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


class LLMEngine:
    def __init__(self, args):
        os.write(1, b"INFO [core.py] Starting an engine\n")
        _log("built", gpus=os.environ.get("CUDA_VISIBLE_DEVICES"), **vars(args))
        config = transformers.AutoConfig.from_pretrained(args.model)
        sees = hasattr(config, "vision_config")
        kind = (
            transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
        )
        self._args, self._queue = args, {}
        self._network = kind.from_pretrained(args.model, dtype=args.dtype)
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(args.tokenizer or args.model)
        if sees:
            settings = args.mm_processor_kwargs or {}
            self._processor = transformers.AutoProcessor.from_pretrained(args.model, **settings)
        defaults = self._network.generation_config
        self._network.generation_config = transformers.GenerationConfig(
            eos_token_id=defaults.eos_token_id
        )
        self.model_config = SimpleNamespace(
            max_model_len=args.max_model_len or config.get_text_config().max_position_embeddings,
            try_get_generation_config=defaults.to_diff_dict,
        )
        scheduler = SimpleNamespace(max_num_seqs=args.max_num_seqs or 256)
        self.vllm_config = SimpleNamespace(scheduler_config=scheduler)

    def _add(self, name, prompt, sampling, lora):
        assert prompt.keys() <= {
            "prompt",
            "prompt_token_ids",
            "multi_modal_data",
            "mm_processor_kwargs",
        }
        assert ("prompt" in prompt) != ("prompt_token_ids" in prompt)
        if media := prompt.get("multi_modal_data"):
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
        if lora is not None and not hasattr(self._network, "peft_config"):
            from peft import PeftModel

            self._network = PeftModel.from_pretrained(self._network, lora.lora_path)
            assert self._args.enable_lora
            assert self._network.peft_config["default"].r <= self._args.max_lora_rank
        self._queue[name] = (inputs, sampling)

    def step(self):
        """Finishes the newest of the running requests, so outputs come out of order."""
        running = list(self._queue)[: self.vllm_config.scheduler_config.max_num_seqs]
        _log("step", queued=len(self._queue))
        under_way = [SimpleNamespace(request_id=name, finished=False) for name in running[:-1]]
        return [*under_way, self._finish(running[-1], *self._queue.pop(running[-1]))]

    def abort_request(self, request_ids):
        for name in request_ids:
            del self._queue[name]

    def _finish(self, name, inputs, sampling):
        sampled = {"temperature": sampling.temperature, "top_k": sampling.top_k}
        if sampling.seed is not None:
            torch.manual_seed(sampling.seed)
        prompt = inputs["input_ids"][0].tolist()
        output = self._network.generate(
            **inputs,
            max_new_tokens=sampling.max_tokens,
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
        ends = torch.tensor(self._network.generation_config.eos_token_id).flatten().tolist()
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
