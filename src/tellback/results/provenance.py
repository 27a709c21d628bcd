"""The digests of a result's models, data, prompts and replies."""

from tellback.results.record import Provenance, TaskRecord
from tellback.results.scored import Scored
from tellback.tasks.definition import TaskDefinition
from tellback.tasks.documents import Doc, collect_input_captions
from tellback.utils.files import digest


def compute_provenance(scored: Scored, record: TaskRecord) -> Provenance:
    """Returns the digests of a stage's models, questions, media, captions, prompts and replies."""
    task = scored.task
    tested = record.captioner if task.is_for_reader else record.model
    reader = record.model if task.is_for_reader else None
    media = {name: digests for name, digests in scored.media.items() if digests}
    captions = collect_captions(scored)
    return Provenance(
        model=tested.identity if tested else None,
        reader=reader.identity if reader else None,
        questions=scored.items_digest,
        media=digest(media) if media else None,
        captions=digest(captions) if captions else None,
        prompts=_digest_prompts(scored),
        replies=digest(scored.replies),
    )


def collect_captions(scored: Scored) -> dict[str, str]:
    """Returns the captions that a task read or wrote, by the id of their image or clip."""
    captions = collect_input_captions(scored.docs)
    return captions or (collect_reply_texts(scored) if scored.task.writes_captions else {})


def collect_reply_texts(scored: Scored) -> dict[str, str]:
    """Returns each document's reply, by the document's id."""
    return {sample.doc["id"]: sample.reply for sample in scored.samples()}


def _digest_prompts(scored: Scored) -> str | None:
    """Returns a hash of the prompts with earlier replies blanked, or None if they are unknown."""
    task, docs = scored.task, sorted(scored.docs, key=lambda doc: doc["id"])
    if task.has_varying_items:  # its prompts hold a model's words, so only its templates count
        templates = (task.config.get(key) for key in ("doc_to_text", "description"))
        return digest([getattr(template, "__name__", template) for template in templates])
    return digest([build_blank_prompts(task, doc) for doc in docs]) if "inputs" in docs[0] else None


def build_blank_prompts(task: TaskDefinition, doc: Doc) -> list[tuple[str, str]]:
    """Returns a document's prompts with the earlier replies blanked out."""
    if not task.reads:
        return task.build_prompts(doc)
    return task.build_prompts(doc | {"inputs": doc["inputs"] | {"caption": "", "reply": ""}})
