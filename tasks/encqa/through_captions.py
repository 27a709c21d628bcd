"""EncQA through captions: the model describes each chart, and the reader answers from that."""

from collections.abc import Sequence
from operator import itemgetter
from typing import Annotated

from more_itertools import unique_everseen

from tellback.tasks.documents import Doc, Documents
from tellback.tasks.encqa.hooks import build_documents, describe_generated_data
from tellback.tasks.options import IS_PROMPT_OPTION, Options, WordLimits


class ChartCaptionOptions(Options):
    prompt_text: Annotated[str | None, IS_PROMPT_OPTION] = None
    word_limits: WordLimits = None


def build_caption_documents(options: ChartCaptionOptions, inputs: bool) -> Documents:
    """Builds a document for each distinct chart to caption."""
    questions = build_documents(options, inputs)
    docs = Documents(
        {"id": doc["cluster"], "cluster": doc["cluster"], "groups": {}, "target": ""}
        | ({"inputs": doc["inputs"] | {"instruction": options.prompt_text}} if inputs else {})
        for doc in unique_everseen(questions, itemgetter("cluster"))
    )
    docs.domains = questions.domains
    return docs


def choose_title(docs: Sequence[Doc]) -> str:
    """Returns the display name, such as "EncQA read through captions"."""
    return f"{describe_generated_data(docs) or 'EncQA'} read through captions"
