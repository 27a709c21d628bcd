"""Finds the replies that formats 1 and 2 cached under other keys."""

import re
from array import array
from collections.abc import Mapping, Sequence
from fnmatch import fnmatch
from functools import cache
from itertools import dropwhile
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from tellback.models.backends.registry import backend_of
from tellback.models.checkpoint import layout
from tellback.models.checkpoint.places import Place, find_place
from tellback.models.defaults import read_checkpoint_defaults
from tellback.models.keys import KEY_PREFIX, hash_request
from tellback.models.prompt import Request
from tellback.models.record import OPERATIONAL_ARGUMENTS
from tellback.models.reply import Reply
from tellback.models.settings import (
    RequestSettings,
    drop_neutral_settings,
    extract_template_arguments,
    get_generation_defaults,
    get_thinking_arguments,
)
from tellback.utils.files import digest, file_digest
from tellback.utils.media.clips import Clip, open_video, read_timeline
from tellback.utils.media.colours import needs_mapping
from tellback.utils.media.frames import Frame, clip_digest
from tellback.utils.media.images import ImageFile, ImageSource
from tellback.utils.secrets import is_secret_name, strip_credentials

if TYPE_CHECKING:
    from tellback.models.spec import ModelSpec

_MARK = "corrected by tellback"
_PROCESSOR_PATTERNS = ("*processor*", "*token*", "chat_template*", "vocab*", "merges*", "*.model")


def find_replies_under_old_keys(
    spec: "ModelSpec",
    settings: RequestSettings,
    seed: int,
    requests: Mapping[str, Request],
    stored: Mapping[str, Reply],
) -> dict[str, Reply]:
    """Returns the replies that an earlier release cached for these requests, by their current keys.
    Format 1 hashed the requested decoding. Format 2 added its departures from format 1."""
    if not requests or all(key.startswith(KEY_PREFIX) for key in stored):
        return {}
    if settings.decoding.expected_over:  # their means were taken at a reply's first digit
        return {}
    if (identity := _compute_old_identity(spec)) is None:
        return {}
    asked, departures = settings.requested, _find_departures(spec, settings)
    parts = [identity, asked.as_kwargs(), seed if asked.do_sample else None]
    common, replies = digest([*parts, departures] if departures else parts), {}
    for key, request in requests.items():
        images = [_compute_old_media_digest(image.source) for image in request.images]
        reply = stored.get(hash_request(common, request, images))
        if reply is not None and not _may_be_wrong(reply):
            replies[key] = reply
    return replies


def _may_be_wrong(reply: Reply) -> bool:
    """Returns whether an old reply may stem from non-finite logits or a server's own frames."""
    changes = " ".join(reply.settings.get("adapted", []))
    return reply.is_one_token_repeated or bool(re.search("(mm_processor|media_io)_kwargs", changes))


def _compute_old_identity(spec: "ModelSpec") -> str | None:
    """Returns the model's identity in formats 1 and 2, which used a folder's path and file times.
    Returns None if those releases loaded or prompted this checkpoint differently."""
    if not spec.has_files:
        return spec.identity
    args, sources = spec.args, spec.sources
    places = {
        key: find_place(key, str(args[key]), args.get("revision"), args, spec.flag)
        for key in ("pretrained", "peft", "delta", "tokenizer", "lora_local_path")
        if args.get(key)
    }
    revisions = {key: _compute_old_revision(place, ["*"]) for key, place in places.items()}
    nearby = [places["pretrained"]]
    if nearby[0] != sources.weights:
        revisions["base"] = _compute_old_revision(sources.weights, ["*"])
        nearby.append(sources.weights)
    if args.get("processor"):
        nearby = [find_place("processor", str(args["processor"]), None, args, spec.flag)]
    elif "tokenizer" in places:
        nearby = [places["tokenizer"]]
    paths = (Path(place.name).absolute() for place in nearby)
    candidates = [place for place in nearby if not place.commit or place == nearby[-1]]
    candidates += [Place.from_folder(p.parent) for p in paths if p.name.startswith("checkpoint")]
    wanted = layout.PROCESSOR_FILES if spec.loads_processor else layout.TOKENIZER_FILES
    processor = next((place for place in candidates if place.match_files(*wanted)), sources.weights)
    if processor not in (sources.weights, places.get("tokenizer")):
        revisions["processor"] = _compute_old_revision(processor, _PROCESSOR_PATTERNS)
    is_unnamed = sources.adapter and not sources.is_adapter_named
    if is_unnamed or len(sources.adapter_files) > 1 or not _has_same_prompts(processor, spec):
        return None
    kept = {
        k: strip_credentials(v)
        for k, v in args.items()
        if k not in OPERATIONAL_ARGUMENTS and not is_secret_name(k)
    }
    settings = [spec.processor_args, spec.chat_template, spec.stock]
    return digest([spec.backend_name, kept, revisions, *settings])


def _compute_old_revision(place: Place, patterns: Sequence[str]) -> str:
    """Returns a hub commit, or a digest of the matching files' names, sizes, times and starts."""
    if place.commit:
        return place.commit
    files = []
    for file in sorted(Path(place.name).iterdir()):
        if file.is_file() and any(fnmatch(file.name, pattern) for pattern in patterns):
            with file.open("rb") as stream:
                start = stream.read(1 << 16).hex()
            files.append([file.name, file.stat().st_size, file.stat().st_mtime_ns, start])
    return digest(files)


def _has_same_prompts(place: Place, spec: "ModelSpec") -> bool:
    """Returns whether prompts are unchanged if all the processor's files come from `place`."""
    if (defaults := read_checkpoint_defaults(spec)) is None:
        return True
    current, old = defaults.chat, backend_of(spec).open_checkpoint(spec).load_chat_format(place)
    template = old.template if old.processor.chat_template else None
    if spec.chat_template and (template != current.template or current.prints_the_date):
        return False
    return not set(old.list_differences(current)) - {"chat template"}


def _compute_old_media_digest(source: ImageSource) -> str:
    """Returns an image's or frame's digest in format 2. That format marked the media that the first
    release had decoded wrongly, so that the replies about them were not reused."""
    if isinstance(source, Frame):
        position = source.clip.times.positions[source.index]
        return digest([_compute_old_clip_digest(source.clip), position])
    if isinstance(source, ImageFile):
        with Image.open(source.path) as image:
            if image.mode == "F" and np.asarray(image).max() <= 1:
                return digest([source.digest(), _MARK])
    return source.digest()


@cache
def _compute_old_clip_digest(clip: Clip) -> str:
    """Returns a video's digest as format 2 of the reply cache computed it."""
    marked = whole = file_digest(clip.path)
    with open_video(clip.path) as (container, stream):
        packets = dropwhile(lambda packet: not packet.is_keyframe, container.demux(stream))
        first = next(frame for packet in packets for frame in packet.decode())
        matrix = first.side_data.get("DISPLAYMATRIX")
        a, b, _, c, d, *_ = array("i", bytes(matrix)) if matrix is not None else (1, 0, 0, 0, 1)
    if needs_mapping(first):  # no older reply is about its true colours
        return clip_digest(clip)
    if a * d < b * c:  # it is mirrored
        marked = digest([marked, _MARK])
    if clip_digest(clip) != whole:
        marked = digest([marked, clip.pixels])
    timeline = read_timeline(clip.path)[0]
    return digest([marked, _MARK]) if timeline.starts_late or timeline.shift else marked


def _find_departures(spec: "ModelSpec", settings: RequestSettings) -> dict[str, Any]:
    """Returns the request settings, such as template arguments, that the first release did not
    send. The second release added these to the hash that keys a cached reply."""
    backend, template_args, asked = backend_of(spec), settings.template_args, settings.requested
    departures: dict[str, Any] = {}
    if settings.end_marker:
        departures["think_end_token"] = settings.end_marker
    if settings.prompt_opens_reasoning:
        departures["prompt_opens_reasoning"] = True
    if settings.doubled_bos:
        departures["one_bos"] = True
    if backend.is_server and template_args:
        departures["template"] = template_args
    # The first release sent temperature 1 for these names, not only for reasoning models.
    was_sampled = re.search(r"5|o[134]", spec.name) and not re.match(r"o\d|gpt-5", spec.name)
    if backend.provider == "openai" and was_sampled and asked.temperature != 1:
        departures["temperature"] = asked.temperature
    if (checkpoint := read_checkpoint_defaults(spec)) is None:
        return departures

    is_vllm, chat = backend.runtime == "vllm", checkpoint.chat
    old_defaults = {} if is_vllm else get_generation_defaults(checkpoint, sampled=asked.do_sample)
    extras = drop_neutral_settings(settings.decoding.extras)
    if extras != drop_neutral_settings(old_defaults | asked.extras):
        departures["decoding"] = extras
    args = get_thinking_arguments(spec.backend) | dict(spec.args)
    switch = {"enable_thinking": args.get("enable_thinking")} if is_vllm else {}
    old_args = {} if chat.is_vlm else extract_template_arguments(args) | switch
    if spec.chat_template and chat.render_sample(template_args) != chat.render_sample(old_args):
        departures["template"] = template_args
    return departures
