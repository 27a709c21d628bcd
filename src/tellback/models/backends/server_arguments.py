"""The model arguments and limits that are specific to servers."""

from pydantic import BaseModel, Field

IMAGE_BYTES = 3_700_000  # in base64 this stays under the 5 MB that providers accept
LARGER_CONTEXT_ADVICE = (
    "Restart the server with a larger context: OLLAMA_CONTEXT_LENGTH or num_ctx for Ollama, "
    "--ctx-size for llama.cpp, --max-model-len for vLLM, or Context Length in LM Studio."
)


class ServerArguments(BaseModel):
    """The model arguments that the harness's client lacks, or reads differently."""

    timeout: float | None = Field(None, gt=0, description="a number of seconds above 0")
    max_wait: float = Field(600, ge=0, description="a number of seconds, 0 or more")
    image_max_side: int | None = Field(None, gt=0, description="a whole number above 0")
    max_image_bytes: int = Field(IMAGE_BYTES, ge=10_000, description="a whole number from 10000")
    api_key_env: str | None = Field(None, description="the name of an environment variable")
    check_prompts: bool = Field(True, description="True or False")
