"""Replies from vLLM. Requests are fed in as others finish, so the engine never runs dry."""

from collections.abc import Generator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from lm_eval.models.utils import resize_image

from tellback.models.backends.local import vllm_sampling_arguments
from tellback.models.checkpoint import layout
from tellback.models.checkpoint.places import Place
from tellback.models.checkpoint.processors import link_processor
from tellback.models.checkpoint.sources import Sources
from tellback.models.engine import Engine, decoded_ahead
from tellback.models.generation import Decoding
from tellback.models.mean_rating import TOP_TOKENS, Token, with_mean
from tellback.models.prompt import RenderedRequest, too_long_with_images
from tellback.models.reply import Batch, Failure, Reply, ending_tokens
from tellback.models.spec import ModelSpec
from tellback.models.video import video_of
from tellback.utils.errors import InputError

# A request holds its preprocessed pixels while it waits.
_MOST_WITH_IMAGES, _MOST_IMAGES = 256, 1024
_ADDED_IN_A_STEP, _ADDED_WITH_IMAGES = 256, 8  # so that finished replies are stored meanwhile


def load_vllm(spec: ModelSpec, args: dict[str, Any], scratch: Path) -> Any:
    """Loads one engine. With `data_parallel_size`, each child process loads one."""
    sources, checkpoint = spec.sources, spec.checkpoint
    if adapter := checkpoint.check_weights(on_vllm=True, downloads=True):
        args |= adapter.vllm_arguments(args) | {"lora_local_path": str(adapter.saved(scratch))}
    weights = sources.weights
    if not _is_plain(sources):
        weights.link([*sources.weight_files, *weights.matching(*layout.MODEL_SETTINGS)], scratch)
        link_processor(sources, scratch)
        weights = Place.at(scratch)
    elif "params.json" in weights.files and sources.weight_files:  # Mistral's own format too
        args = {"config_format": "hf", "load_format": "hf"} | args
    # vLLM would take Mistral's own tokenizer where it can, which has no chat template.
    args = {"tokenizer_mode": "hf", "tokenizer_revision": weights.commit} | args
    args |= {"pretrained": weights.name, "revision": weights.commit, "data_parallel_size": 1}
    if spec.processor_args:
        args["mm_processor_kwargs"] = {**args.get("mm_processor_kwargs", {}), **spec.processor_args}
    lm = spec.model_class(**args)
    if checkpoint.sees:
        lm.processor = checkpoint.processor({})
    else:
        given = {name: args[name] for name in ["add_bos_token"] if args.get(name) is not None}
        lm.tokenizer = checkpoint.processor(given)
    return lm


def _is_plain(sources: Sources) -> bool:
    """vLLM takes everything from one folder, and every file of weights in a local one."""
    weights = sources.weights
    others = {name for name in layout.weight_files(weights) if "/" not in name}
    others -= set(sources.weight_files)
    is_together = {sources.processor or weights, sources.tokenizer} == {weights}
    return is_together and not weights.subfolder and bool(weights.commit or not others)


class VllmEngine(Engine):
    path = "vllm"

    def generate(
        self, requests: Sequence[RenderedRequest], settings: Decoding, seed: int
    ) -> Generator[Batch, None, None]:
        engine, arguments = self.lm.model.llm_engine, vllm_sampling_arguments(settings)
        arguments |= {"logprobs": TOP_TOKENS} if settings.expected_over else {}
        defaults = self.lm.model.model_config.try_get_generation_config()
        endings = ending_tokens(defaults.get("eos_token_id"), self.lm)
        # Twice what it runs at once, so that there is always a queue.
        most, step = 2 * engine.vllm_config.scheduler_config.max_num_seqs, _ADDED_IN_A_STEP
        if requests[0].images:
            room = max(_ADDED_WITH_IMAGES, _MOST_IMAGES // len(requests[0].images))
            most, step = min(most, _MOST_WITH_IMAGES, room), _ADDED_WITH_IMAGES
        waiting, running = decoded_ahead(requests, step), dict[str, str]()  # keys, by vLLM's ids
        try:
            while True:
                for request in islice(waiting, min(step, most - len(running))):
                    running[self._add(request, arguments, seed)] = request.key
                if not running:
                    return
                done = [output for output in engine.step() if output.finished]
                if batch := {
                    running.pop(output.request_id): self._reply(output, endings, settings)
                    for output in done
                }:
                    yield batch
        except GeneratorExit:
            engine.abort_request(list(running))
            raise

    def _add(self, request: RenderedRequest, arguments: dict[str, Any], seed: int) -> str:
        """Returns the id that its output will have."""
        from vllm import SamplingParams
        from vllm.exceptions import VLLMValidationError

        seeded = {"seed": request.seed(seed)} if arguments["temperature"] else {}
        try:
            (internal,) = self.lm.model.enqueue(
                [self._prompt(request)],
                SamplingParams(**seeded | arguments),
                lora_request=self.lm.lora_request,
                use_tqdm=False,
            )
        except (ValueError, VLLMValidationError) as error:
            raise InputError(f"vLLM refuses the request for {request.id}: {error}") from None
        return str(internal).partition("-")[0]

    def _prompt(self, request: RenderedRequest) -> dict[str, Any]:
        lm, context = self.lm, request.context
        if not request.images:
            return {"prompt_token_ids": lm.tok_encode(context)}
        sizes = (lm.image_width, lm.image_height, lm.image_max_side)
        images = [resize_image(image.copy(), *sizes) for image in request.images]
        has_bos = context.startswith(getattr(lm.tokenizer, "bos_token", None) or "\0")
        text = {"prompt_token_ids": lm.tok_encode(context)} if has_bos else {"prompt": context}
        if request.video is None or request.video.mode != "native":
            return text | {"multi_modal_data": {"image": images}}
        clip = video_of(images, request.video.times, lm.processor)
        unsampled = {"do_sample_frames": False}
        return text | {
            "multi_modal_data": {"video": [(clip.frames, clip.metadata | unsampled)]},
            "mm_processor_kwargs": unsampled,
        }

    def _reply(self, output: Any, endings: frozenset[int], settings: Decoding) -> Reply | Failure:
        made, length = output.outputs[0], len(output.prompt_token_ids)
        if made.finish_reason not in ("stop", "length"):
            return Failure(f"vLLM ended the request with '{made.finish_reason}'")
        room = self.lm.max_length - settings.max_gen_toks
        if length > room:  # vLLM would shorten the reply instead
            raise too_long_with_images(length, room)
        reply = self.detokenizer.reply(list(made.token_ids), length, endings, settings)
        reply = reply.but(cut_off=made.finish_reason == "length")
        if not settings.expected_over:
            return reply
        steps = zip(made.token_ids, made.logprobs, strict=True)
        return with_mean(reply, [self._token(*step) for step in steps], settings.expected_over)

    def _token(self, chosen: int, likeliest: Mapping[int, Any]) -> Token:
        tokens = {
            number: Token(token=self.detokenizer.with_markers([number]), logprob=entry.logprob)
            for number, entry in likeliest.items()
        }
        return tokens[chosen].model_copy(update={"top_logprobs": list(tokens.values())})
