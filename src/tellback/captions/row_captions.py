"""Captions that are keyed by the ids of a set's rows, where an image has several such ids."""

from collections.abc import Mapping, Sequence

from more_itertools import flatten, unique_everseen

from tellback.tasks.documents import Doc, Sample, get_caption_id


def assign_row_captions(
    docs: Sequence[Doc], all_docs: Sequence[Doc], captions: Sequence[Sample]
) -> tuple[Sequence[Doc], Sequence[Sample]]:
    """Returns `docs`, and the captions under the ids by which those documents look them up.

    An image whose rows all have the same caption keeps one. Otherwise each question gets its own
    row's caption, and a document about the whole image is repeated for each different caption.
    """
    row_ids: dict[str, list[str]] = {}
    for doc in all_docs:
        row_ids.setdefault(get_caption_id(doc), []).extend(doc.get("row_ids", ()))
    by_id = {sample.doc["id"]: sample for sample in captions}
    row_only_ids = set(flatten(row_ids.values())) - row_ids.keys()
    if row_only_ids.isdisjoint(by_id):  # the captions are keyed by image
        return docs, captions
    keys = {image: _choose_keys(image, rows or [image], by_id) for image, rows in row_ids.items()}
    renamed = {
        key: by_id[row]._replace(doc=by_id[row].doc | {"id": key})
        for by_row in keys.values()
        for row, key in by_row.items()
        if row in by_id
    }
    assigned = []
    for doc in docs:
        image = get_caption_id(doc)
        doc_keys = list(unique_everseen(keys[image][row] for row in doc.get("row_ids", [image])))
        for key in doc_keys:
            inputs = doc.get("inputs", {}) | {"caption_id": key}
            copy = {"id": key, "made_from": doc["id"]} if len(doc_keys) > 1 else {}
            assigned.append(doc if key == image else doc | copy | {"inputs": inputs})
    return assigned, list(renamed.values())


def _choose_keys(image: str, rows: Sequence[str], captions: Mapping[str, Sample]) -> dict[str, str]:
    """Returns the key of each row's caption. Rows with equal captions share a key."""
    first_rows = {captions[row].reply: row for row in reversed(rows) if row in captions}
    if len(first_rows) < 2:
        return dict.fromkeys(rows, image)
    return {
        row: f"{image}#{first_rows[captions[row].reply] if row in captions else row}"
        for row in rows
    }
