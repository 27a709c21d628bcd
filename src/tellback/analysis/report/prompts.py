"""The report's part "How it was prompted"."""

from collections.abc import Mapping
from dataclasses import dataclass

from pydantic import BaseModel, TypeAdapter, ValidationError

from tellback.models.record import ModelRecord
from tellback.results.record import WholePrompt
from tellback.tasks.benchmark import TaskRun


class _Message(BaseModel):
    role: str
    content: str


def _format_messages(prompt: str) -> str:
    """Formats a server's prompt, which is stored as JSON messages, as each role with its text.
    Any other prompt is returned unchanged."""
    try:
        messages = TypeAdapter(list[_Message]).validate_json(prompt)
    except ValidationError:
        return prompt
    return "\n\n".join(f"[{message.role}]\n{message.content}" for message in messages)


@dataclass(frozen=True)
class Prompting:
    """Where one of a run's models was loaded from, and one full prompt that it received."""

    model: str
    origins: Mapping[str, str]
    prompt: WholePrompt | None

    @classmethod
    def from_record(cls, model: ModelRecord, prompt: WholePrompt | None) -> "Prompting":
        """Collects where a model's weights, tokenizer and template came from, with a prompt."""
        origins = {}
        if loaded := model.loaded_from:
            template = f"{loaded.chat_template} (digest {loaded.chat_template_digest})"
            origins = {
                "Weights": loaded.weights,
                "Adapter": ", ".join(loaded.adapter),
                "Image settings": loaded.processor or "",
                "Tokenizer": loaded.tokenizer,
                "Chat template": template if loaded.chat_template else "none",
            }
        if prompt and not model.loaded_from:
            prompt = prompt.replace(text=_format_messages(prompt.text))
        return cls(model.name, {part: place for part, place in origins.items() if place}, prompt)


def list_promptings(run: TaskRun, *, shows_data: bool) -> list[Prompting]:
    """Returns the origins and an example prompt of the run's captioner and answering model."""
    captioning = run.captioning.record.prompt if run.captioning else None
    models = [(run.record.captioner, captioning), (run.record.model, run.record.prompt)]
    promptings = (
        Prompting.from_record(model, prompt if shows_data else None)
        for model, prompt in models
        if model
    )
    return [prompting for prompting in promptings if prompting.origins or prompting.prompt]
