"""Draft questions about a user's media: their prompts, reply parsers and rule-based checks."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from more_itertools import map_reduce

from tellback.captions.earlier import load_earlier
from tellback.models.video import VideoInput
from tellback.tasks.documents import Doc
from tellback.utils.answers.cleaning import strip_reasoning_and_markdown
from tellback.utils.errors import InputError, join_few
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
_MAX_OPTION_LENGTH, _MAX_QUESTION_LENGTH = 120, 300
_LABEL = re.compile(r"^(?:[-•]|\(?(?:\d|[A-Da-d])[.):](?=\s|$)|(?:wrong )?answers? ?\d?:)\s*", re.I)
_QUESTION_LABEL = re.compile(r"^(?:\d[.)]\s*)?(?:(?:question|q) ?\d?:)?\s*", re.IGNORECASE)
_STOP_WORDS = frozenset({"a", "an", "the", "is", "are", "of", "in", "this"})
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
    rejection: tuple[str, str] | None = None  # the check that failed, and the details

    @property
    def id(self) -> str:
        return f"{self.item}/{self.index}"


def build_question_prompt(draft: Draft, noun: str, reference: str, round_number: int) -> str:
    """Returns the prompt that asks a VLM to write a question and answer on the draft's aspect."""
    context = f"{reference}\n" if reference else ""
    another = (
        f" Ask about a less obvious detail (variation {round_number})." if round_number else ""
    )
    return (
        f"{context}Write a question about {draft.aspect} in this {noun}, and its answer."
        f"{another}\nQuestion:"
    )


def build_answer_prompt(draft: Draft, reference: str) -> str:
    """Returns the prompt that asks a VLM to answer the draft's question in a few words."""
    context = f"{reference}\n" if reference else ""
    return f"{context}{draft.question} Answer in one to three words."


def build_distractor_prompt(draft: Draft) -> str:
    """Returns the prompt that asks a VLM for three plausible wrong answers."""
    return (
        f"{draft.question} {draft.answer} is right. Name three other possible answers, which fit "
        "this scene but are wrong. Use a numbered list."
    )


def build_top_up_prompt(draft: Draft) -> str:
    """Returns a simpler prompt, for a model that gave too few distractors the first time."""
    request = "Name three other possible answers. Use a numbered list."
    return f"{draft.question} {draft.answer} is right. {request}"


def build_truth_prompt(draft: Draft, distractor: str) -> str:
    """Returns the yes/no prompt that asks a VLM whether a distractor is in fact true."""
    return f'{draft.question} Is "{distractor}" a true answer? Answer yes or no.'


def parse_question(reply: str) -> tuple[str, str]:
    """Parses the first question in a reply and the answer after it. Either may be empty."""
    before, mark, after = strip_reasoning_and_markdown(reply).replace("؟", "?").partition("?")
    if not mark:
        return "", ""
    question = _QUESTION_LABEL.sub("", before.rsplit("\n", 1)[-1].strip()).strip('"“')
    answer = parse_answer(after.lstrip('"”'))
    return f"{question}?", "" if "?" in answer else answer


def parse_answer(reply: str) -> str:
    """Returns a reply's first line, without reasoning or markdown, as an option's text."""
    line = strip_reasoning_and_markdown(reply).partition("\n")[0]
    return _normalize_option(line.rstrip(". "))  # "3." is an answer here, not a list's label


def parse_distractors(reply: str, answer: str, known: Sequence[str] = ()) -> list[str]:
    """Parses up to three distinct wrong options from a reply, starting with those already
    `known`."""
    text = re.sub(
        r"(?<=[.,;]) (?=[2-9]\. \S)", "\n", strip_reasoning_and_markdown(reply)
    )  # a list run into one line
    lines = [line for line in text.split("\n") if line.strip() and line.strip()[-1] != ":"]
    parts = lines if len(lines) >= DISTRACTORS else re.split(r"[,;\n]", "\n".join(lines))
    distinct = {_tokenize(answer): answer}
    for option in filter(_tokenize, map(_normalize_option, [*known, *parts])):
        distinct.setdefault(_tokenize(option), option)
    return list(distinct.values())[1 : DISTRACTORS + 1]


def _normalize_option(text: str) -> str:
    """Strips an option's list label and punctuation and capitalises it, so style reveals
    nothing."""
    bare = re.sub(r"^(?:and|or) ", "", _LABEL.sub("", text.strip())).strip(' .,;"“”[]')
    return bare[:1].upper() + bare[1:]


def _tokenize(text: str) -> tuple[str, ...]:
    """Returns a text's lower-case words, without stop words unless it has no others."""
    words = re.findall(r"\w+", text.lower())
    return tuple([word for word in words if word not in _STOP_WORDS] or words)


def _contains_phrase(text: str, part: str) -> bool:
    """Returns whether `part`'s words occur in a row in `text`, ignoring case and stop words."""
    return f" {' '.join(_tokenize(part))} " in f" {' '.join(_tokenize(text))} "


def check_question(draft: Draft) -> str | None:
    """Returns why a draft's question or answer is unusable, or None if both are usable."""
    if len(draft.question.split()) < 2 or len(draft.question) > _MAX_QUESTION_LENGTH:
        return "no question, or an overlong one"
    if not _tokenize(draft.answer) or len(draft.answer) > _MAX_OPTION_LENGTH:
        return "no answer, or an overlong one"
    is_yes_no = re.match(r"(?:yes|no)(?:,|$)", draft.answer, re.IGNORECASE)
    return "a yes/no question cannot have three distractors" if is_yes_no else None


def check_distractors(draft: Draft) -> str | None:
    """Returns why a draft's distractors are unusable, or None if they are usable."""
    if len(draft.distractors) < DISTRACTORS:
        return f"{len(draft.distractors)} distinct distractor(s)"
    return (
        "an overlong distractor" if max(map(len, draft.distractors)) > _MAX_OPTION_LENGTH else None
    )


def check_duplicate(draft: Draft, earlier: Sequence[Draft]) -> str | None:
    """Returns which earlier question a draft repeats, or None. A repeat has the same words, or
    mostly the same words and the same answer."""
    words = set(_tokenize(draft.question))
    for other in earlier:
        other_words = set(_tokenize(other.question))
        overlap = len(words & other_words) / (len(words | other_words) or 1)
        if overlap == 1 or (overlap >= 0.6 and _tokenize(other.answer) == _tokenize(draft.answer)):
            return f"repeats {other.question!r}"
    return None


def check_giveaway(draft: Draft) -> str | None:
    """Returns how a draft's wording or option lengths give its answer away, or None."""
    quoted = [
        _contains_phrase(draft.question, option) for option in (draft.answer, *draft.distractors)
    ]
    if quoted[0] and not any(quoted[1:]):
        return "the question repeats the answer"
    for option in draft.distractors:
        if _contains_phrase(option, draft.answer) or _contains_phrase(draft.answer, option):
            return f"{option!r} repeats the answer"
    length, others = len(draft.answer), [len(option) for option in draft.distractors]
    if length > max(2 * max(others), max(others) + 8) or min(others) > max(2 * length, length + 8):
        return "the answer stands out by its length"
    return None


def drop_incomplete_end(reply: str) -> str:
    """Returns a cut-off reply up to its last punctuation mark or line break."""
    return reply[: max(reply.rfind(mark) for mark in "?,;.\n") + 1]


@dataclass(frozen=True)
class Collection:
    """The images or clips in a user's folder, with any reference captions."""

    is_video: bool
    files: dict[str, Path]  # by id: the path below the folder, without its suffix
    references: dict[str, str]
    notes: list[str]

    @property
    def noun(self) -> str:
        """The word for one item in prompts: "video" or "image"."""
        return "video" if self.is_video else "image"

    def build_items(self, sampling: Sampling, mode: VideoInput) -> list[Doc]:
        """Returns a document for each image or clip, with its path and any frame settings."""
        if not self.is_video:
            return [{"id": n, "inputs": {"images": [str(path)]}} for n, path in self.files.items()]
        video = {"sampling": vars(sampling), "video_input": mode}
        return [{"id": n, "inputs": {"video": str(p), **video}} for n, p in self.files.items()]


def load_collection(folder: Path, references: Path | None) -> Collection:
    """Finds the images or clips below a folder, and matches them to the captions in
    `references`."""
    paths = [path for path in sorted(folder.rglob("*")) if not path.name.startswith(".")]
    clips = [path for path in paths if path.suffix.lower() in VIDEO_SUFFIXES]
    images = [path for path in paths if path.suffix.lower() in _IMAGE_SUFFIXES]
    if bool(clips) == bool(images):
        contents = "both clips and images" if clips else "no clips or images"
        raise InputError(
            f"{folder}: holds {contents}. Give a folder that holds only images or only clips."
        )
    by_id = map_reduce(
        clips or images, lambda p: "_".join(p.relative_to(folder).with_suffix("").parts)
    )
    if clashing := [name for name, same in by_id.items() if len(same) > 1]:
        raise InputError(f"{folder}: several files are named {join_few(clashing)}. Rename them.")
    files = {name: same[0].absolute() for name, same in by_id.items()}
    if references is None:
        return Collection(bool(clips), files, {}, [])
    by_name = {name: Content((path.as_posix(),)) for name, path in files.items()}
    texts = load_earlier(references, contents=by_name).texts
    matched = {name: texts[name].strip() for name in files if name in texts}
    if not matched:
        raise InputError(
            f"{references}: no id is the name of a file in {folder}. Use the files' names as the "
            "ids."
        )
    unmatched = [name for name in files if name not in matched]
    note = f"{len(unmatched)} item(s) have no reference caption: {join_few(unmatched)}."
    return Collection(bool(clips), files, matched, [note] if unmatched else [])
