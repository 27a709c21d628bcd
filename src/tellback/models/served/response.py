"""What a server's response amounts to: a reply, a refusal of the item, or a failure."""

import json
import re
import time
from email.utils import parsedate_to_datetime
from typing import Any

from more_itertools import always_iterable

from tellback.models.reply import Failure, Reply
from tellback.utils.errors import excerpt
from tellback.utils.secrets import redact

_FILTERED = re.compile(
    r"content[_ ](?:filter|policy|management policy)|ResponsibleAIPolicy|prohibited_content"
    r"|invalid_prompt|^(?:refusal|safety|recitation)$",
    re.IGNORECASE,
)
_OUT_OF_CREDIT = re.compile(r"insufficient_quota|billing_not_active|credit balance", re.IGNORECASE)
_THINKING_PARTS = ("thinking", "reasoning")


def read_response(status: int, body: str, retry_after: str = "0") -> Reply | Failure:
    try:
        parsed = json.loads(body)
    except (ValueError, RecursionError):
        parsed = None
    if status < 400:
        try:
            return _completion(parsed)
        except (LookupError, TypeError, AttributeError):
            return Failure(f"no answer in {excerpt(redact(body), 200)}")
    complaint = redact(_complaint(parsed) or (body if parsed is None else json.dumps(parsed)))
    if status in (400, 422) and _FILTERED.search(complaint):
        return Reply("", refusal=complaint[:2000])
    passes = status in (408, 409, 429) or status >= 500
    return Failure(
        f"HTTP {status}: {excerpt(complaint, 200)}",
        may_pass=passes and not _OUT_OF_CREDIT.search(complaint),
        retry_after=_seconds(retry_after),
        status=status,
        complaint=complaint,
    )


def _complaint(error: Any, depth: int = 0) -> str:
    """An error's own words, without the copy of the request that some servers add."""
    if depth > 8 or error is None:
        return ""
    if isinstance(error, dict):
        names = ("error", "detail", "param", "loc", "message", "msg", "code", "metadata", "raw")
        error = [error.get(name) for name in names]
    if isinstance(error, list):
        return " ".join(filter(None, (_complaint(part, depth + 1) for part in error)))
    return error if isinstance(error, str) else ""


def _completion(parsed: Any) -> Reply | Failure:
    choice = parsed["choices"][0]
    message, ending = choice.get("message") or {}, str(choice.get("finish_reason"))
    text, thought = _text_and_thought(message)
    if message.get("refusal") or _FILTERED.search(ending):
        words = [message.get("refusal"), text, f"(finish_reason {ending})"]
        return Reply("", refusal=" ".join(map(str, filter(None, words))))
    cut_off = ending == "length"
    if (
        parsed.get("error")
        or ending in ("error", "abort")
        or (text is None and not (cut_off or thought))
    ):
        return Failure(f"no content (finish_reason {excerpt(ending)})")
    usage = parsed.get("usage") if isinstance(parsed.get("usage"), dict) else {}
    asked, said = usage.get("prompt_tokens"), usage.get("completion_tokens")
    reply = Reply(text or "", cut_off, (asked, said) if type(asked) is type(said) is int else None)
    if hidden := (usage.get("completion_tokens_details") or {}).get("reasoning_tokens"):
        thought = thought or f"({hidden} tokens that the server does not show)"
    # Hosted models also reason without showing it, and then the limit leaves no text.
    in_reasoning = not reply.strip() and (cut_off or bool(thought))
    return (
        reply.but(reasoning=thought, in_reasoning=in_reasoning)
        if thought or in_reasoning
        else reply
    )


def _text_and_thought(message: dict[str, Any]) -> tuple[str | None, str]:
    content = message.get("content")
    thoughts = [message.get("reasoning_content") or message.get("reasoning")]
    if isinstance(content, list):  # of parts, as Mistral sends
        for part in (part for part in content if part.get("type") in _THINKING_PARTS):
            own = part.get(part["type"]) or part.get("text")
            thoughts += [
                x.get("text") if isinstance(x, dict) else x
                for x in always_iterable(own, (str, dict))
            ]
        texts = [
            part.get("text", "") for part in content if part.get("type") not in _THINKING_PARTS
        ]
        content = "".join(map(str, texts)) or None
    thought = "\n".join(own.strip() for own in thoughts if isinstance(own, str)).strip()
    return content if isinstance(content, str) else None, thought


def _seconds(retry_after: str) -> float:
    """The header holds a number of seconds or a date."""
    try:
        return float(retry_after)
    except ValueError:
        try:
            return parsedate_to_datetime(retry_after).timestamp() - time.time()
        except ValueError:
            return 0.0
