"""Checks the model names and the token counts in a server's responses.

Every reply passes these checks before it is cached. `runner/server_check.py` compares a server with
the replies of earlier commands.
"""

import string
from collections.abc import Callable, Sequence

from tellback.models.backends.server_arguments import LARGER_CONTEXT_ADVICE
from tellback.models.backends.server_listing import Listing
from tellback.models.backends.server_probes import SMALLEST_CONTEXT, TOLERANCE, Measurement
from tellback.models.prompt import RenderedRequest, list_modalities
from tellback.models.reply import Reply
from tellback.models.server_history import Coverage, ServerHistory
from tellback.models.video import is_native
from tellback.utils.errors import InputError, join_few

_LETTERS = string.ascii_letters.encode()


class ServerFaultError(InputError):
    """The server's own responses show that it did not do what it was asked."""


def check_model_name(answered: str, name: str, listing: Listing, history: ServerHistory) -> None:
    """Raises if a response names another listed model than was requested, or than earlier ones."""
    history.answered_as = history.answered_as or answered
    if listing.must_be_another_model(name, answered, history.other_names):
        raise ServerFaultError(
            f"The server does not list {name}, and answered for it with {answered}, which would "
            f"also answer for {join_few(sorted(history.other_names))} in this sweep. Serve each "
            "checkpoint under its own name, or leave this one out."
        )
    for expected in (name, history.answered_as):
        if listing.are_different_models(expected, answered):
            raise ServerFaultError(
                f"The server answered a request for {name} with {answered}, which it lists as "
                f"another model than {expected}. Load {expected} on the server, or write "
                f"model={answered} if that is the model that you mean."
            )


class PromptCheck:
    """Chooses the requests of one job that are probed, and raises if a prompt was not whole.

    If the largest prompts arrive whole, so do the others. So those are probed before the first
    reply is accepted, and after that only a request whose count lies outside what has been probed.
    """

    def __init__(
        self,
        requests: Sequence[RenderedRequest],
        history: ServerHistory,
        measure: Callable[[RenderedRequest], Measurement],
    ) -> None:
        self._history, self._measure = history, measure
        self._unchecked = requests

    def check_reply(self, request: RenderedRequest, reply: Reply) -> None:
        """Tests for truncation if a reply's prompt token count is outside the verified range."""
        if not (reply.tokens and reply.tokens[0]):
            return
        self.check_largest()
        count, coverage = reply.tokens[0], self._get_coverage(request)
        is_high = count >= max(coverage.tokens, SMALLEST_CONTEXT)
        images = len(request.images)
        is_low = images > 0 and count + 2 * TOLERANCE < images * coverage.tokens_per_image
        if is_high or is_low:
            self._probe(request)
            coverage.add_count(count, images)

    def check_largest(self) -> None:
        """Tests once whether the server truncates the largest prompts or drops their images."""
        requests, self._unchecked = self._unchecked, ()
        if not requests:
            return
        for size_of in (_count_images, _count_bytes, _count_non_letters):
            largest = max(requests, key=size_of)
            coverage = self._get_coverage(largest)
            may_be_lost = largest.images or _count_bytes(largest) >= 2 * SMALLEST_CONTEXT
            if may_be_lost and size_of(largest) > coverage.sizes.get(size_of.__name__, 0):
                self._probe(largest)

    def _get_coverage(self, request: RenderedRequest) -> Coverage:
        """Returns the prompt sizes verified so far for this request's modality."""
        modality = "".join(list_modalities([request])) or "text"
        return self._history.coverage.setdefault(modality, Coverage())

    def _probe(self, request: RenderedRequest) -> None:
        """Raises if the server loses part of this prompt. Otherwise extends the verified range."""
        measurement = self._measure(request)
        if measurement.has_loss:
            raise ServerFaultError(
                f"{_describe_loss(request, measurement)} Then run the same command again. If the "
                "server's counts are wrong instead, add check_prompts=False to its arguments."
            )
        coverage = self._get_coverage(request)
        coverage.tokens = max(coverage.tokens, measurement.capacity)
        if measurement.tokens:
            coverage.add_count(measurement.tokens - 1, len(request.images))
        for size_of in (_count_images, _count_bytes, _count_non_letters):
            known = coverage.sizes.get(size_of.__name__, 0)
            coverage.sizes[size_of.__name__] = max(known, size_of(request))


def _describe_loss(request: RenderedRequest, measurement: Measurement) -> str:
    """Returns the error message for a prompt that was truncated or that lost images."""
    if measurement.is_truncated:
        return (
            f"The server truncates long prompts: it counts only {measurement.tokens:,} tokens for "
            f"{request.id}, so the model did not get all of that prompt. {LARGER_CONTEXT_ADVICE}"
        )
    if len(request.images) == 1 or is_native(request.video):
        return (
            f"The server drops images: its count of prompt tokens for {request.id} is the same "
            "without them. Serve a vision model with its projector, such as llama.cpp's --mmproj, "
            "and with a context that has room for them. For clips, try video_input=timed_frames."
        )
    return (
        f"The server drops images: its count of {measurement.tokens:,} prompt tokens for "
        f"{request.id} does not cover all {len(request.images)} of them. Check that the model "
        f"takes that many images, or send fewer frames. {LARGER_CONTEXT_ADVICE}"
    )


def _encode_prompt(request: RenderedRequest) -> bytes:
    """Returns a request's prompt as bytes: its text, or its chat messages in JSON."""
    return str(getattr(request.context, "prompt", request.context)).encode(errors="replace")


def _count_images(request: RenderedRequest) -> int:
    return len(request.images)


def _count_bytes(request: RenderedRequest) -> int:
    """Returns the length of a request's prompt in bytes, without its images."""
    return len(_encode_prompt(request))


def _count_non_letters(request: RenderedRequest) -> int:
    """Counts the prompt's bytes that are not ASCII letters, which take more tokens than words."""
    return len(_encode_prompt(request).translate(None, _LETTERS))
