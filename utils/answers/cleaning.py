"""Extracts the answer part of a reply, and normalises its punctuation and markup."""

import re
from functools import lru_cache

from tellback.utils import reasoning

BOLD = "**"
_HEAD, _TAIL = 4_000, 12_000  # the characters that are read of a very long reply
_CHARACTER_MAP = str.maketrans(
    {"−": "-", "–": "-", "\u2011": "-", "—": " - "}
    | {"’": "'", "“": '"', "”": '"', "\uff1a": ":", "。": ". "}
    | {"\r": "\n", "\t": " ", "\xa0": " ", "\u202f": " ", "\u200b": "", "`": "", "$": "", "•": "-"}
)
_REWRITES = [
    (re.compile(pattern, re.MULTILINE), replacement)
    for pattern, replacement in [
        (r"[\ue000-\uf8ff]|</?s>|<\|?(?:im_end|endoftext|end_of_utterance|eot_id)\|?>", ""),
        (r"\\[()\[\],;!]|\\(?:left|right|displaystyle)\b|\^\{?\\circ\}?", ""),
        (r"\\(?:text|math)(?:bf|rm|it)?\{([^{}]{0,200})\}", r"\1"),
        (r"\{,\}", ","),
        (r"\\[dt]?frac\{(-?[\d.]{1,20})\}\{([\d.]{1,20})\}", r"\1/\2"),
        (r"\\[dt]?frac\{([^{}]{1,200})\}\{([^{}]{1,200})\}", r"(\1) / (\2)"),
        (r"\\approx\b", "≈"),
        (r"\\(?:times|cdot)\b", "×"),
        (r"\\div\b", "÷"),
        (r"\\([% ])", r"\1"),
        (r"\\n(?![a-z])", "\n"),  # a line break that the model spelt out
        (r"__|\*{3}", BOLD),
        (r"^ *+\* ", "- "),
        (r"(?<=[\d)]) ?\* ?(?=[\d(])", " × "),
        (r"(?<!\*)\*(?!\*)|^ *+#++ |^> ", ""),
        (r" {2,}", " "),
    ]
]
_NEXT_QUESTION = re.compile(
    r"(?:(?<=\n)|(?<=[.!?] ))(?:\*\*)?(?:Q|Question|Human|User|Problem|Caption)(?: ?\d{1,3})?"
    r"(?:\*\*)?:",
    re.MULTILINE,
)


def strip_reasoning_and_markdown(reply: str) -> str:
    """Returns the reply without its reasoning, Markdown emphasis or answer tags."""
    return re.sub(r"[*`$]|__|</?answer>", "", reasoning.split_reasoning(reply).answer).strip()


def clean_reply(reply: str) -> str:
    """Returns a reply's answer part, normalised. Bold stays, since it may mark the answer."""
    # A `Reply` has lost its box tokens already, and remembers what stood between them.
    return _clean_reply_cached(reply, getattr(reply, "boxed", ""))


@lru_cache(maxsize=4096)  # a reader gives the same few replies again and again
def _clean_reply_cached(reply: str, stored_box: str) -> str:
    """Drops a reply's reasoning, invented follow-up questions and markup, and caps its length."""
    parts = reasoning.split_reasoning(reply)
    boxed = parts.boxed or stored_box
    text = _drop_invented_questions(parts.answer)
    if len(text) > _HEAD + _TAIL:
        text = f"{text[:_HEAD].rpartition(' ')[0]}\n{text[-_TAIL:].partition(' ')[2]}"
    if boxed and boxed in text:
        text += f"\n<answer>{boxed}</answer>"
    return normalize_markup(text)


def normalize_markup(text: str) -> str:
    """Rewrites Unicode punctuation, LaTeX and Markdown as plain text, keeping only bold."""
    text = text.translate(_CHARACTER_MAP)
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    return text.strip()


def _drop_invented_questions(text: str) -> str:
    """Cuts the text where the model goes on with a question of its own, such as "Q2:"."""
    for match in _NEXT_QUESTION.finditer(text):
        is_quoted = text[max(0, match.start() - 9) : match.start()].rstrip().endswith(":")
        if not is_quoted:
            return text[: match.start()].strip()
    return text
