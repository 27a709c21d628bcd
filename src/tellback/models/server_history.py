"""What one command has learnt about a server. These records travel with the model's spec."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

Payload = dict[str, Any]  # the JSON body of a request, or a part of one


@dataclass(frozen=True)
class Dialect:
    """The changes that requests need for one server to accept them."""

    omitted_settings: frozenset[str] = frozenset()
    limit_name: str | None = None  # the server's name for the token limit
    at_temperature_1: bool = False
    merges_system: bool = False  # the system message goes into the user's message
    max_budget: int | None = None  # the thinking budget that the server has room for
    min_limit: int = 0  # the lowest token limit that the server accepts
    has_few_logprobs: bool = False


@dataclass
class Coverage:
    """The range of prompts that have been shown to reach a server's model whole."""

    sizes: dict[str, int] = field(default_factory=dict)  # the largest, by each measure of size
    tokens: int = 0  # every count below this one is covered
    tokens_per_image: float = math.inf  # the lowest

    def add_count(self, tokens: int, images: int) -> None:
        """Records that a prompt with this many tokens and images reached the model whole."""
        self.tokens = max(self.tokens, tokens + 1)
        if images:
            self.tokens_per_image = min(self.tokens_per_image, tokens / images)


@dataclass
class ServerHistory:
    dialect: Dialect = Dialect()
    last_answered: Payload | None = None  # the last request that got a reply
    needs_budget: bool = False  # the server rejected a request whose reasoning reached the limit
    # Whether reasoning_effort="none" turns thinking off. None until that has been tried.
    obeys_no_effort: bool | None = None
    max_in_flight: int | None = None  # set after concurrent requests have failed together
    answered_as: str | None = None  # the model that the first response named
    other_names: set[str] = field(default_factory=set)  # that a sweep asks the same server for
    coverage: dict[str, Coverage] = field(default_factory=dict)  # for text, images and video
    is_folder_checked: bool = False  # against the saved results of the whole folder
    checked_files: set[Path] = field(default_factory=set)  # of replies, which a check has covered
    unchecked_reason: str | None = None  # why a check got no reply; may be empty
    verified_keys: set[str] = field(
        default_factory=set
    )  # keys of replies known to be from this server

    @property
    def has_answered(self) -> bool:
        return self.last_answered is not None
