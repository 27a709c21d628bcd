"""A live judge's prompts. The question comes last, so that an item's requests share a prefix."""

from tellback.tasks.documents import Doc
from tellback.tasks.options import user_path
from tellback.tasks.ratings.options import BUILT_IN_RUBRICS, RatingsOptions, parse_name_list
from tellback.utils.errors import InputError, unknown_name_error
from tellback.utils.files.text import read_json, read_text
from tellback.utils.records.columns import normalise_column
from tellback.utils.words import quote_for_prompt

ALIGNMENT, QUALITY = BUILT_IN_RUBRICS
# Each question, and what the two ends of its scale mean.
_BUILT_IN = {
    ALIGNMENT: ("How well does the image show {prompt}?", "not at all", "exactly"),
    QUALITY: (
        "How good is the image's visual quality, whatever it shows?",
        "badly blurred or distorted",
        "sharp, natural and free of flaws",
    ),
}
_PROMPT = "{prompt}"
_REFERENCE = "The first image is a reference. The second is the image to rate."
_REQUEST = "Give a rating from {} to {}. Answer with a single number."


def load_rubrics(options: RatingsOptions, prompt_column: str | None) -> list[str]:
    """Returns, for each dimension, a built-in rubric's name or the user's own text."""
    if not options.rubric:
        raise InputError(
            "A live judge needs to be told what to rate. Add --option rubric=alignment for the "
            "agreement with the prompt, rubric=quality, or rubric=FILE with your own words."
        )
    path = user_path(options.rubric)
    if path.suffix.lower() == ".json":
        rubrics = _parse_rubric_json(read_json(path), options)
    else:
        names = (
            [options.rubric] if _is_rubric_file(options.rubric) else parse_name_list(options.rubric)
        )
        rubrics = list(map(_resolve_rubric, names))
    if options.is_rated and len(rubrics) != len(options.human):
        raise InputError(
            f"There are {len(options.human)} dimension(s) under `human` and {len(rubrics)} "
            "rubric(s). Give one for each, in the same order, as in rubric=quality,alignment."
        )
    needs_prompt = any(rubric == ALIGNMENT or _PROMPT in rubric for rubric in rubrics)
    if needs_prompt and prompt_column is None:
        raise InputError("The rubric needs each prompt. Add --option prompt=COLUMN.")
    return rubrics


def _is_rubric_file(name: str) -> bool:
    return len(name) < 255 and name not in _BUILT_IN and user_path(name).is_file()


def _resolve_rubric(name: str) -> str:
    """Returns a built-in rubric's name unchanged, or else the text of the file that it names."""
    if name in _BUILT_IN:
        return name
    if not _is_rubric_file(name):
        error = unknown_name_error("rubric", name[:60], _BUILT_IN)
        raise InputError(f"{error} For your own words, give the path of a text file.")
    if not (text := read_text(user_path(name)).strip()):
        raise InputError(f"{name}: is empty. Write the rubric in it.")
    return text


def _parse_rubric_json(value: object, options: RatingsOptions) -> list[str]:
    """Validates a JSON object of rubrics by column, and returns them in the dimensions' order."""
    if not (isinstance(value, dict) and all(isinstance(t, str) and t for t in value.values())):
        raise InputError(
            f'{options.rubric}: not a rubric. Write it as {{"COLUMN": "what to rate"}}.'
        )
    texts = {normalise_column(name): text.strip() for name, text in value.items()}
    names = options.human if options.is_rated else list(texts)
    if missing := [name for name in names if name not in texts]:
        raise unknown_name_error(f"dimension in {options.rubric}:", missing[0], texts)
    return [texts[name] for name in names]


def build_prompts(doc: Doc) -> list[str]:
    """Builds the judge's rating prompts for an image, one for each rubric."""
    opening = f"{_REFERENCE}\n\n" if len(doc["inputs"]["images"]) > 1 else ""
    return [opening + _build_rating_question(doc, rubric) for rubric in doc["inputs"]["rubrics"]]


def _build_rating_question(doc: Doc, rubric: str) -> str:
    (lowest, highest), prompt = doc["inputs"]["scale"], doc.get("prompt", "")
    if rubric not in _BUILT_IN:
        if prompt and _PROMPT not in rubric:
            rubric = f"The image was made for this prompt: {_PROMPT}\n\n{rubric}"
        filled = rubric.replace(_PROMPT, quote_for_prompt(prompt))
        return f"{filled}\n{_REQUEST.format(lowest, highest)}"
    if rubric == ALIGNMENT and not prompt:
        raise InputError(f"The item {doc['id']} has no prompt to match. Fill it in.")
    question, worst, best = _BUILT_IN[rubric]
    request = _REQUEST.format(f"{lowest} ({worst})", f"{highest} ({best})")
    return f"{question.format(prompt=quote_for_prompt(prompt))}\n{request}"
