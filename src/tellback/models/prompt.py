"""A request, before and after it is rendered for one model."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from tellback.models.video import VideoFrames, is_native
from tellback.utils.errors import InputError
from tellback.utils.files import digest
from tellback.utils.media.images import LazyImage


@dataclass(frozen=True)
class Prompt:
    """Cache keys hash these fields by name, so renaming one would invalidate cached replies."""

    text: str
    system: str = ""
    images: int = 0

    def merge_system_message(self, text: str | None = None) -> str:
        """Joins the system message and the user's text, for a model that has no system role."""
        return "\n\n".join(filter(None, [self.system, text or self.text]))


@dataclass(frozen=True)
class Request:
    id: str
    group: str  # requests of one group start alike, as a caption's questions do
    prompt: Prompt
    images: Sequence[LazyImage] = ()
    video: VideoFrames | None = None


@dataclass(frozen=True)
class RenderedRequest:
    key: str  # under which its reply is stored
    id: str
    group: str
    context: Any  # the prompt, as this model must be given it
    images: Sequence[LazyImage]
    video: VideoFrames | None = None
    seed_key: str = ""  # what its random numbers depend on, beside the run's seed

    def derive_seed(self, run_seed: int) -> int:
        """Returns this request's own seed, so that a sampled reply does not depend on its batch."""
        return int(digest([run_seed, self.seed_key])[:15], 16)


def list_modalities(requests: Iterable[Request | RenderedRequest]) -> set[str]:
    """Returns which of "image" and "video" the requests show. Separate frames count as images."""
    return {"video" if is_native(r.video) else "image" for r in requests if r.images}


def check_image_count(lm: object, needed: int) -> None:
    """Raises if the harness's model would send fewer images than the largest request has."""
    allowed = getattr(lm, "max_images", None)
    if isinstance(allowed, int) and allowed < needed:
        raise InputError(
            f"A document has {needed} images, but this backend would send only {allowed}. "
            f"Add max_images={needed} to --model_args."
        )


class PromptTooLongError(InputError):
    """A prompt and the room for its reply do not both fit into the model's context."""


def too_long_with_images(length: int, room: int) -> InputError:
    """Returns the error for a prompt whose image tokens make it too long for the context."""
    return PromptTooLongError(
        f"With its images a prompt has {length} tokens, and the model has room for {room}. Use "
        "fewer pixels (--processor_args, or for clips the option frame_pixels) or fewer frames, or "
        "lower max_gen_toks or max_think_toks."
    )
