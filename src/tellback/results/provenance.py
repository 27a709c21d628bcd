"""The digests of what is behind a result."""

from tellback.results import kinds
from tellback.results.notes import Note
from tellback.results.record import Provenance, TaskRecord
from tellback.results.samples import replies_digest
from tellback.results.scored import Scored
from tellback.tasks.definition import TaskDefinition
from tellback.tasks.documents import Doc, caption_id
from tellback.utils.files import digest


def provenance_of(scored: Scored, entry: TaskRecord) -> Provenance:
    task, docs = scored.task, sorted(scored.docs, key=lambda doc: doc["id"])
    tested, reader = (entry.captioner, entry.model) if task.reads_captions else (entry.model, None)
    media = {name: own for name, own in scored.media.items() if own}
    has_inputs = "inputs" in docs[0]
    captions = captions_of(scored)
    return Provenance(
        model=tested.identity if tested else None,
        reader=reader.identity if reader else None,
        questions=scored.items_digest,
        media=digest(media) if media else None,
        captions=digest(captions) if captions else None,
        prompts=digest([prompts_of(task, doc) for doc in docs]) if has_inputs else None,
        replies=replies_digest(scored.replies),
    )


def captions_of(scored: Scored) -> dict[str, str]:
    """Those that a task wrote or read, by the id of their image or clip."""
    if scored.task.writes_captions:
        return {doc["id"]: outcome["picked"] for doc, outcome in scored.marked()}
    docs = scored.docs if scored.task.reads_captions else []
    return {caption_id(doc): doc["inputs"]["caption"] for doc in docs if "inputs" in doc}


def prompts_of(task: TaskDefinition, doc: Doc) -> list[tuple[str, str]]:
    """Without the caption, which is the model's work and not the task's."""
    return task.prompts(
        doc | ({"inputs": doc["inputs"] | {"caption": ""}} if task.reads_captions else {})
    )


def rereading_notes(task: TaskDefinition, stored: Doc) -> list[Note]:
    """What to say when another version of a task asked the model."""
    if (then := stored["tellback"]["version"]) == task.version:
        return []
    kind = kinds.READ_AGAIN if then in task.same_prompts else kinds.OTHER_PROMPTS
    return [kind(task=task.name, then=str(then), now=str(task.version))]
