"""A user's media, and a question while it is being written: its prompts, replies and checks."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from more_itertools import map_reduce

from tellback.captions.earlier import load_earlier
from tellback.models.video import VideoInput
from tellback.tasks.documents import Doc
from tellback.utils.answers.cleaning import plain
from tellback.utils.errors import InputError, first_few
from tellback.utils.identity import Content
from tellback.utils.media.clips import Sampling
from tellback.utils.media.frames import VIDEO_SUFFIXES

DEFAULT_ASPECTS = {
    "Object": "the main object",
    "Attribute": "the color of something",
    "Action": "what is happening",
    "Setting": "the place",
    "Count": "the number of things",
}
DISTRACTORS = 3
_LONGEST_OPTION, _LONGEST_QUESTION = 120, 300
_LABEL = re.compile(r"^(?:[-•]|\(?(?:\d|[A-Da-d])[.):](?=\s|$)|(?:wrong )?answers? ?\d?:)\s*", re.I)
_QUESTION_LABEL = re.compile(r"^(?:\d[.)]\s*)?(?:(?:question|q) ?\d?:)?\s*", re.IGNORECASE)
_FILLERS = frozenset({"a", "an", "the", "is", "are", "of", "in", "this"})
_IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".tif", ".tiff", ".avif", ".gif")


@dataclass
class Draft:
    item: str
    index: int
    category: str
    aspect: str
    question: str = ""
    answer: str = ""
    distractors: list[str] = field(default_factory=list)
    replies: dict[str, str] = field(default_factory=dict)  # by stage, for the rejects file
    rejection: tuple[str, str] | None = None  # the reason, and its particulars

    @property
    def id(self) -> str:
        return f"{self.item}/{self.index}"


def question_prompt(draft: Draft, noun: str, reference: str, round_number: int) -> str:
    context = f"{reference}\n" if reference else ""
    another = (
        f" Ask about a less obvious detail (variation {round_number})." if round_number else ""
    )
    return (
        f"{context}Write a question about {draft.aspect} in this {noun}, and its answer."
        f"{another}\nQuestion:"
    )


def answer_prompt(draft: Draft, reference: str) -> str:
    context = f"{reference}\n" if reference else ""
    return f"{context}{draft.question} Answer in one to three words."


def distractor_prompt(draft: Draft) -> str:
    return (
        f"{draft.question} {draft.answer} is right. Name three other possible answers, which fit "
        "this scene but are wrong. Use a numbered list."
    )


def top_up_prompt(draft: Draft) -> str:
    """A simpler prompt, for a model that gave too few distractors the first time."""
    request = "Name three other possible answers. Use a numbered list."
    return f"{draft.question} {draft.answer} is right. {request}"


def truth_prompt(draft: Draft, distractor: str) -> str:
    return f'{draft.question} Is "{distractor}" a true answer? Answer yes or no.'


def read_question(reply: str) -> tuple[str, str]:
    """The first question in a reply and the answer after it. Either may be empty."""
    before, mark, after = plain(reply).replace("؟", "?").partition("?")
    if not mark:
        return "", ""
    question = _QUESTION_LABEL.sub("", before.rsplit("\n", 1)[-1].strip()).strip('"“')
    answer = read_answer(after.lstrip('"”'))
    return f"{question}?", "" if "?" in answer else answer


def read_answer(reply: str) -> str:
    line = plain(reply).partition("\n")[0]
    return _option(line.rstrip(". "))  # "3." is an answer here, not a list's label


def read_distractors(reply: str, answer: str, known: Sequence[str] = ()) -> list[str]:
    listed = re.sub(r"(?<=[.,;]) (?=[2-9]\. \S)", "\n", plain(reply))  # a list run into one line
    lines = [line for line in listed.split("\n") if line.strip() and line.strip()[-1] != ":"]
    parts = lines if len(lines) >= DISTRACTORS else re.split(r"[,;\n]", "\n".join(lines))
    distinct = {_words(answer): answer}
    for option in filter(_words, map(_option, [*known, *parts])):
        distinct.setdefault(_words(option), option)
    return list(distinct.values())[1 : DISTRACTORS + 1]


def _option(text: str) -> str:
    """Evenly capitalised and unpunctuated, so that style cannot mark out the answer."""
    bare = re.sub(r"^(?:and|or) ", "", _LABEL.sub("", text.strip())).strip(' .,;"“”[]')
    return bare[:1].upper() + bare[1:]


def _words(text: str) -> tuple[str, ...]:
    words = re.findall(r"\w+", text.lower())
    return tuple([word for word in words if word not in _FILLERS] or words)


def _contains(text: str, part: str) -> bool:
    return f" {' '.join(_words(part))} " in f" {' '.join(_words(text))} "


def malformed_question(draft: Draft) -> str | None:
    if len(draft.question.split()) < 2 or len(draft.question) > _LONGEST_QUESTION:
        return "no question, or an overlong one"
    if not _words(draft.answer) or len(draft.answer) > _LONGEST_OPTION:
        return "no answer, or an overlong one"
    is_yes_no = re.match(r"(?:yes|no)(?:,|$)", draft.answer, re.IGNORECASE)
    return "a yes/no question cannot have three distractors" if is_yes_no else None


def malformed_options(draft: Draft) -> str | None:
    if len(draft.distractors) < DISTRACTORS:
        return f"{len(draft.distractors)} distinct distractor(s)"
    return "an overlong distractor" if max(map(len, draft.distractors)) > _LONGEST_OPTION else None


def duplicate(draft: Draft, earlier: Sequence[Draft]) -> str | None:
    """The same words, or mostly the same words with the same answer."""
    words = set(_words(draft.question))
    for other in earlier:
        other_words = set(_words(other.question))
        overlap = len(words & other_words) / (len(words | other_words) or 1)
        if overlap == 1 or (overlap >= 0.6 and _words(other.answer) == _words(draft.answer)):
            return f"repeats {other.question!r}"
    return None


def giveaway(draft: Draft) -> str | None:
    quoted = [_contains(draft.question, option) for option in (draft.answer, *draft.distractors)]
    if quoted[0] and not any(quoted[1:]):
        return "the question repeats the answer"
    for option in draft.distractors:
        if _contains(option, draft.answer) or _contains(draft.answer, option):
            return f"{option!r} repeats the answer"
    length, others = len(draft.answer), [len(option) for option in draft.distractors]
    if length > max(2 * max(others), max(others) + 8) or min(others) > max(2 * length, length + 8):
        return "the answer stands out by its length"
    return None


def without_cut_end(reply: str) -> str:
    """What a reply said in full before the token limit ended it."""
    return reply[: max(reply.rfind(mark) for mark in "?,;.\n") + 1]


@dataclass(frozen=True)
class Collection:
    is_video: bool
    files: dict[str, Path]  # by id: the path below the folder, without its suffix
    references: dict[str, str]
    notes: list[str]

    @property
    def noun(self) -> str:
        return "video" if self.is_video else "image"

    def items(self, sampling: Sampling, mode: VideoInput) -> list[Doc]:
        """Returns a document for each file, with the inputs that show it to a model."""
        shown = {"sampling": vars(sampling), "video_input": mode}
        return [
            {"id": name}
            | {
                "inputs": {"video": str(path), **shown}
                if self.is_video
                else {"images": [str(path)]}
            }
            for name, path in self.files.items()
        ]


def collect(folder: Path, references: Path | None) -> Collection:
    paths = [path for path in sorted(folder.rglob("*")) if not path.name.startswith(".")]
    clips = [path for path in paths if path.suffix.lower() in VIDEO_SUFFIXES]
    images = [path for path in paths if path.suffix.lower() in _IMAGE_SUFFIXES]
    if bool(clips) == bool(images):
        found = "both clips and images" if clips else "no clips or images"
        raise InputError(
            f"{folder}: holds {found}. Give a folder that holds only images or only clips."
        )
    named = map_reduce(
        clips or images, lambda p: "_".join(p.relative_to(folder).with_suffix("").parts)
    )
    if clashing := [name for name, same in named.items() if len(same) > 1]:
        raise InputError(f"{folder}: several files are named {first_few(clashing)}. Rename them.")
    files = {name: same[0].absolute() for name, same in named.items()}
    if references is None:
        return Collection(bool(clips), files, {}, [])
    ids = [*files, *(path.name for path in files.values())]
    texts = load_earlier(references, contents=dict.fromkeys(ids, Content())).texts
    keys = {n: next((k for k in (n, path.name) if k in texts), None) for n, path in files.items()}
    matched = {name: texts[key].strip() for name, key in keys.items() if key}
    if not matched:
        raise InputError(
            f"{references}: no id is the name of a file in {folder}. Use the files' names as the "
            "ids."
        )
    lacking = [name for name in files if name not in matched]
    note = f"{len(lacking)} item(s) have no reference caption: {first_few(lacking)}."
    return Collection(bool(clips), files, matched, [note] if lacking else [])
