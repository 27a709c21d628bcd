"""Set aside what is no part of a model's answer, and spell the rest in one way."""

import re
from functools import lru_cache

from tellback.utils import reasoning

BOLD = "**"
_HEAD, _TAIL = 4_000, 12_000  # the characters that are read of a very long reply
_SPELLINGS = str.maketrans(
    {
        "−": "-",
        "–": "-",
        "\u2011": "-",
        "—": " - ",
        "’": "'",
        "“": '"',
        "”": '"',
        "\uff1a": ":",
        "。": ". ",
    }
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


def plain(reply: str) -> str:
    """The reply without reasoning or Markdown emphasis."""
    return re.sub(r"[*`$]|__|</?answer>", "", reasoning.split(reply).answer).strip()


def cleaned(reply: str) -> str:
    """The answer part of a reply, spelt in one way. Bold stays, since it may mark the answer."""
    # A `Reply` has lost its box tokens already, and remembers what stood between them.
    return _cleaned(reply, getattr(reply, "boxed", ""))


@lru_cache(maxsize=4096)  # a reader gives the same few replies again and again
def _cleaned(reply: str, remembered_box: str) -> str:
    parts = reasoning.split(reply)
    boxed = parts.boxed or remembered_box
    text = _before_invented_questions(parts.answer)
    if len(text) > _HEAD + _TAIL:
        text = f"{text[:_HEAD].rpartition(' ')[0]}\n{text[-_TAIL:].partition(' ')[2]}"
    return respelt(text + (f"\n<answer>{boxed}</answer>" if boxed and boxed in text else ""))


def respelt(text: str) -> str:
    text = text.translate(_SPELLINGS)
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    return text.strip()


def _before_invented_questions(text: str) -> str:
    """A reply may repeat its own question first. Any later one is the model's invention."""
    for later in _NEXT_QUESTION.finditer(text):
        is_quoted = text[max(0, later.start() - 9) : later.start()].rstrip().endswith(":")
        if not is_quoted:
            return text[: later.start()].strip()
    return text
