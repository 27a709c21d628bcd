"""Generation with vLLM. Requests are added as others finish, so the engine is never idle."""

from collections.abc import Generator, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

from lm_eval.models.utils import resize_image
from more_itertools import chunked, flatten

from tellback.models.backends.vllm_settings import (
    build_sampling_arguments,
    read_vllm_context_length,
)
from tellback.models.engine import Engine, prefetch
from tellback.models.generation import Decoding
from tellback.models.mean_rating import TOP_TOKENS, add_mean_rating, list_tokens
from tellback.models.prompt import RenderedRequest, too_long_with_images
from tellback.models.reply import Batch, Failure, Reply, collect_end_tokens
from tellback.models.video import build_native_video, is_native
from tellback.utils.errors import InputError
from tellback.utils.memory import available_memory

_MAX_IMAGES = 2048  # in flight, which is twice the requests that vLLM runs at once on an H100
# Only so many are added between two steps, so that finished replies are stored meanwhile.
_TEXT_REQUESTS_PER_STEP, _IMAGE_REQUESTS_PER_STEP = 256, 8
_DECODING_THREADS = 4
VllmPrompt = dict[str, Any]


class _RequestLimit:
    """The most requests that are in flight, whether running or queued."""

    def __init__(self, max_num_seqs: int, images_each: int) -> None:
        """Sets the limit to twice `max_num_seqs`, or lower for requests with many images."""
        self._limit = 2 * max_num_seqs  # so that there is always a queue
        self._step = _IMAGE_REQUESTS_PER_STEP if images_each else _TEXT_REQUESTS_PER_STEP
        # A request holds its pixels until it ends. They may take half of the free main memory.
        self._free_memory_floor = available_memory() // 2 if images_each else None
        if images_each:
            self._limit = min(self._limit, max(self._step, _MAX_IMAGES // images_each))

    def count_to_add(self, in_flight: int) -> int:
        """Returns how many requests may be added before the next step, given the free memory."""
        if self._free_memory_floor is not None and available_memory() < self._free_memory_floor:
            # Memory that a finished request frees is reused, but may not show as available.
            self._limit = min(self._limit, max(self._step, in_flight))
            self._free_memory_floor = None
        return max(0, min(self._step, self._limit - in_flight))


class VllmEngine(Engine):
    path = "vllm"
    has_tokenizer = True

    def __init__(self, lm: Any, generation_defaults: Mapping[str, Any] | None = None) -> None:
        """Takes end tokens from `generation_defaults`, or else from the engine's own defaults."""
        super().__init__(lm)
        if generation_defaults is None:
            generation_defaults = lm.model.model_config.try_get_generation_config()
        self._end_tokens = collect_end_tokens(generation_defaults.get("eos_token_id"), lm)
        self._context_length = read_vllm_context_length(lm)

    def generate(
        self, requests: Sequence[RenderedRequest], settings: Decoding, seed: int
    ) -> Generator[Batch, None, None]:
        """Keeps vLLM's queue filled, and yields the replies that each step finishes."""
        engine, arguments = self.lm.model.llm_engine, self._build_sampling_arguments(settings)
        max_num_seqs = engine.vllm_config.scheduler_config.max_num_seqs
        limit = _RequestLimit(max_num_seqs, max(len(request.images) for request in requests))
        waiting = zip(requests, self._build_prompts(requests), strict=True)
        running: dict[str, str] = {}  # the requests' keys, by vLLM's ids
        try:
            while True:
                for request, prompt in islice(waiting, limit.count_to_add(len(running))):
                    running[self._enqueue(request, prompt, arguments, seed)] = request.key
                if not running:
                    return
                done = [output for output in engine.step() if output.finished]
                keys = [running.pop(output.request_id) for output in done]
                if keys:
                    replies = [self._convert_output(output, settings) for output in done]
                    yield dict(zip(keys, replies, strict=True))
        except (GeneratorExit, InputError):
            engine.abort_request(list(running))
            raise

    def _build_sampling_arguments(self, settings: Decoding) -> dict[str, Any]:
        """Returns the arguments of SamplingParams, with end tokens and any log-probabilities."""
        arguments = build_sampling_arguments(settings)
        if settings.expected_over:
            arguments["logprobs"] = TOP_TOKENS
        if not arguments.get("ignore_eos"):
            end_tokens = {*self._end_tokens, *arguments.get("stop_token_ids", [])}
            arguments["stop_token_ids"] = sorted(end_tokens)
        return arguments

    def _enqueue(
        self, request: RenderedRequest, prompt: VllmPrompt, arguments: dict[str, Any], seed: int
    ) -> str:
        """Adds a request to vLLM's queue, and returns the id that its output will have."""
        from vllm import SamplingParams
        from vllm.exceptions import VLLMValidationError

        seeded = {"seed": request.derive_seed(seed)} if arguments["temperature"] else {}
        try:
            (internal,) = self.lm.model.enqueue(
                [prompt],
                SamplingParams(**seeded | arguments),
                lora_request=self.lm.lora_request,
                use_tqdm=False,
            )
        except (ValueError, VLLMValidationError) as error:
            raise InputError(f"vLLM refuses the request for {request.id}: {error}") from None
        return str(internal).partition("-")[0]

    def _build_prompts(self, requests: Sequence[RenderedRequest]) -> Iterator[VllmPrompt]:
        """Yields vLLM's prompt for each request, tokenizing or decoding media ahead in threads."""
        if not any(request.images for request in requests):
            contexts = chunked((request.context for request in requests), _TEXT_REQUESTS_PER_STEP)
            for tokens in flatten(prefetch(self.lm.tok_encode, contexts, count=2)):
                yield {"prompt_token_ids": tokens}
            return
        decoded = prefetch(
            self._decode_media, requests, _IMAGE_REQUESTS_PER_STEP, _DECODING_THREADS
        )
        bos = getattr(self.lm.tokenizer, "bos_token", None)
        for request, media in zip(requests, decoded, strict=True):
            # vLLM would add a second BOS token to a text that has one.
            if not media or (bos and request.context.startswith(bos)):
                yield {"prompt_token_ids": self.lm.tok_encode(request.context)} | media
            else:
                yield {"prompt": request.context} | media

    def _decode_media(self, request: RenderedRequest) -> VllmPrompt:
        """Decodes and resizes a request's images or clip into vLLM's `multi_modal_data`."""
        if not request.images:
            return {}
        lm = self.lm
        sizes = (lm.image_width, lm.image_height, lm.image_max_side)
        images = [resize_image(image.copy(), *sizes) for image in request.images]
        if request.video is None or not is_native(request.video):
            return {"multi_modal_data": {"image": images}}
        clip = build_native_video(images, request.video.times, lm.processor)
        unsampled = {"do_sample_frames": False}
        return {
            "multi_modal_data": {"video": [(clip.frames, clip.metadata | unsampled)]},
            "mm_processor_kwargs": unsampled,
        }

    def _convert_output(self, output: Any, settings: Decoding) -> Reply | Failure:
        """Converts vLLM's output to a reply. Raises if the prompt left too little room."""
        result, length = output.outputs[0], len(output.prompt_token_ids)
        if result.finish_reason not in ("stop", "length"):
            return Failure(f"vLLM ended the request with '{result.finish_reason}'")
        room = self._context_length - settings.max_gen_toks
        if length > room:  # vLLM would shorten the reply instead
            raise too_long_with_images(length, room)
        reply = self.detokenizer.decode_reply(
            list(result.token_ids), length, self._end_tokens, settings
        )
        reply = reply.with_changes(cut_off=result.finish_reason == "length")
        if not settings.expected_over:
            return reply
        logprobs = ({n: entry.logprob for n, entry in step.items()} for step in result.logprobs)
        tokens = list_tokens(zip(result.token_ids, logprobs, strict=True), self.detokenizer)
        return add_mean_rating(reply, tokens, settings.expected_over)
