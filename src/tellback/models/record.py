"""What a run keeps of a model."""

from typing import Any

from pydantic import BaseModel, ConfigDict

IN_MEMORY = "in memory"  # in place of a back end's name
UNKNOWN = "unknown "  # starts the revision of weights in memory that cannot be hashed


class ModelRecord(BaseModel):
    model_config = ConfigDict(extra="allow")

    name: str
    backend: str | None = None
    args: dict[str, Any] = {}  # without keys
    processor_args: dict[str, Any] = {}
    revisions: dict[str, str] = {}
    identity: str | None = None
    parameters: int | None = None
