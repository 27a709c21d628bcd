"""Loads a checkpoint's processor or tokenizer from the places that `Sources` names."""

import json
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import transformers

from tellback.models.checkpoint import layout
from tellback.models.checkpoint.chat_format import ChatFormat
from tellback.models.checkpoint.places import CONFIG, File, Place
from tellback.models.checkpoint.sources import Sources, read_template
from tellback.utils.errors import InputError, TellbackError, unknown_name_error
from tellback.utils.files import digest

_FRAME_SAMPLING_SETTINGS = {"fps", "num_frames", "min_frames", "max_frames", "do_sample_frames"}


def load_processor(
    name: str, *, is_vlm: bool, settings: Mapping[str, Any], shown: object = None
) -> Any:
    """Loads a vision model's processor, or else a tokenizer. Errors call the source `shown`."""
    loader = transformers.AutoProcessor if is_vlm else transformers.AutoTokenizer
    try:
        # With mistral_common installed, Mistral's tokenizers would come without their template.
        processor = loader.from_pretrained(name, mistral_format=False, **settings)
        if is_vlm and not ChatFormat(processor).is_vlm:
            raise ValueError("it has only a tokenizer")
    except TellbackError:
        raise
    except Exception as error:
        check_remote_code(error, shown or name, "that model's arguments")
        raise InputError(
            f"Could not load a {'processor' if is_vlm else 'tokenizer'} from {shown or name} "
            f"({get_first_line(error)}). Name one with processor=NAME in that model's arguments."
        ) from None
    return processor


def assemble_processor(
    sources: Sources, *, is_vlm: bool, settings: Mapping[str, Any], flag: str
) -> tuple[Any, File | None]:
    """Loads a checkpoint's processor, or a text model's tokenizer, and sets the first usable chat
    template. Also returns that template's file, or None if the built-in one stays."""
    place, part = (sources.processor, "processor") if is_vlm else (sources.tokenizer, "tokenizer")
    if place is None or sources.tokenizer is None:
        raise InputError(
            f"{sources.weights} was saved without its {part}. Add "
            f"{part}=NAME to {flag}, naming the model that it was trained from."
        )
    if place == sources.tokenizer:
        processor = load_processor(
            place.name, is_vlm=is_vlm, settings=place.arguments | dict(settings)
        )
    else:
        with TemporaryDirectory() as folder:
            link_processor(sources, Path(folder))
            shown = f"{place} and {sources.tokenizer}"
            processor = load_processor(folder, is_vlm=is_vlm, settings=settings, shown=shown)
    built_in = getattr(processor, "chat_template", None)
    for file in sources.templates:
        processor.chat_template = read_template(file)
        if processor.chat_template and (not is_vlm or ChatFormat(processor).supports_images):
            return processor, file
    processor.chat_template = built_in
    return processor, None


def link_processor(sources: Sources, folder: Path) -> None:
    """Joins the parts of a processor in one folder, since loaders take it only from one."""
    parts: list[tuple[Place | None, tuple[str, ...]]] = [
        (sources.weights, (CONFIG, *layout.CODE)),
        (sources.processor, (*layout.PROCESSOR_FILES, "*processing_*.py")),
        (sources.tokenizer, (*layout.TOKENIZER_FILES, *layout.TOKENIZER_SETTINGS)),
    ]
    for place, patterns in parts:
        if place:
            place.link(place.match_files(*patterns), folder)


def fingerprint_chat_format(chat: ChatFormat) -> str | None:
    """Digests a processor's behaviour, which stays the same when a trainer saves it again in other
    bytes. Returns None for a tokenizer whose rules cannot be listed."""
    tokenizer, processor = chat.tokenizer, chat.processor
    if not hasattr(tokenizer, "backend_tokenizer"):
        return None
    rules = json.loads(tokenizer.backend_tokenizer.to_str())
    rules["padding"] = rules["truncation"] = None  # left behind by the last call in training
    settings = processor.to_dict() if chat.is_vlm else {}
    settings.pop("chat_template", None)
    kinds = [type(tokenizer).__name__, type(processor).__name__]
    # The padding token is left out, because trainers add one and vLLM never pads.
    special = {k: v for k, v in tokenizer.special_tokens_map.items() if k != "pad_token"}
    return digest([kinds, rules, special, tokenizer.split_special_tokens, settings])


def check_processor_args(processor: Any, settings: Mapping[str, Any]) -> None:
    """Raises for a setting that would have no effect. A processor silently ignores unknown ones."""
    known = set()
    if name := min(settings.keys() & _FRAME_SAMPLING_SETTINGS, default=None):
        raise InputError(
            f"tellback chooses a clip's frames itself, so {name} in --processor_args would have no "
            "effect. Use the options frames and fps, as in --option frames=32."
        )
    parts = (getattr(processor, f"{kind}_processor", None) for kind in ("image", "video"))
    for part in (processor, *parts):
        known |= {key for key in getattr(part, "__dict__", {}) if not key.startswith("_")}
        known |= set(getattr(getattr(part, "valid_kwargs", None), "__annotations__", {}))
    if unknown_names := settings.keys() - known:
        raise unknown_name_error("name in --processor_args:", min(unknown_names), known)


def check_remote_code(error: Exception, checkpoint: object, arguments: str) -> None:
    """Raises if transformers has refused to run the code that comes with a checkpoint."""
    if "trust_remote_code" in str(error):
        raise InputError(
            f"{checkpoint} comes with its own code, which has to run for it to load. If you trust "
            f"that code, add trust_remote_code=True to {arguments}."
        ) from None


def get_first_line(error: Exception) -> str:
    return str(error).strip().split("\n")[0]
