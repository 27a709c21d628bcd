"""The result file of the authors' script: for each image id, a list of its marked questions."""

from pathlib import Path
from string import ascii_uppercase

from more_itertools import map_reduce

from tellback.captions.mcqa import is_cannot_answer
from tellback.results.scored import Replies
from tellback.tasks.captionqa.scoring import official_letter
from tellback.tasks.documents import Doc, Documents
from tellback.utils.records import DataFile, Row


def read_results(path: Path, docs: Documents) -> Replies | None:
    results = DataFile(path).mapping
    if results is None or not all(isinstance(v, list) for v in results.values()):
        return None
    by_image = map_reduce(docs, lambda doc: doc["cluster"])
    replies, picks, same_order = {}, {}, True
    for image, entries in results.items():
        asked = by_image.get(image)
        for index, entry in enumerate(entries if asked else []):
            row = Row(f"{path}, {image}, entry {index}", entry)
            if not asked or index >= len(asked) or not _is_same(row, asked[index]):
                raise row.error(
                    "the data has another question here. Give the --data that this file was made "
                    "from."
                )
            doc = asked[index]
            reply, pick = row.text("model_response", ""), _recorded_pick(row, doc)
            same_order &= official_letter(reply, len(doc["options"])) == pick
            replies[doc["id"]], picks[doc["id"]] = [reply], [pick or ""]
    if same_order:
        return replies
    docs.notes.append(
        "This file's options were in another order (its script shuffles only the chosen split), "
        "so both filters use its recorded model_answer in place of the reply."
    )
    return picks


def _is_same(row: Row, doc: Doc) -> bool:
    return bool(row.text("question") == doc["question"] and row.texts("choices") == doc["choices"])


def _recorded_pick(row: Row, doc: Doc) -> str | None:
    if "model_answer" not in row.fields:
        raise row.error("no 'model_answer'. Give the file as the authors' script wrote it.")
    if row.fields["model_answer"] is None:
        return None
    picked = row.text("model_answer")
    for letter, option in zip(ascii_uppercase, doc["options"], strict=False):
        if option == picked or (is_cannot_answer(option) and is_cannot_answer(picked)):
            return letter
    raise row.error("its model_answer is none of the options. Check the option yes_no.")
