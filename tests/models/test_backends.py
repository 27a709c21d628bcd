import subprocess
import sys

import pytest

from tellback import InputError
from tellback.models import stock
from tellback.models.backends.registry import backend_of
from tellback.models.checks import check_spec, resolve_video_mode, takes_images
from tellback.models.generation import Decoding
from tellback.models.spec import ModelSpec

ADDRESS = {"base_url": "http://127.0.0.1:1/v1/chat/completions"}  # nothing is sent to it


@pytest.mark.parametrize(
    ("name", "kind", "is_multimodal"),
    [
        ("dummy", "Backend", False),
        ("hf", "HfBackend", False),
        ("hf-multimodal", "HfBackend", True),
        ("mamba_ssm", "TransformersBackend", False),
        ("local-completions", "CompletionsBackend", False),
        ("anthropic-chat", "AnthropicBackend", False),
        ("local-chat-completions", "ChatServerBackend", True),
        ("openai-chat-completions", "OpenAIBackend", True),
    ],
)
def test_the_harnesss_classes_are_known_by_their_names(name, kind, is_multimodal):
    spec = ModelSpec(name)
    assert type(backend_of(spec)).__name__ == kind
    assert takes_images(spec) == is_multimodal


def test_a_server_gets_a_video_only_on_request():
    spec = ModelSpec("local-chat-completions", ADDRESS)
    modes = [resolve_video_mode(spec, asked) for asked in ("auto", "native")]
    assert modes == ["timed_frames", "native"]


def test_an_object_that_is_no_model_is_refused():
    with pytest.raises(InputError, match="dict"):
        check_spec(ModelSpec({}), shows_images=False)
    assert stock.choose_video_mode(None, "auto") == "timed_frames"


def test_a_value_out_of_range_is_named():
    with pytest.raises(InputError, match="max_gen_toks"):
        Decoding.parse({"max_tokens": 0})
    with pytest.raises(InputError, match="temperature"):
        Decoding.parse({"temperature": "hot"})
    spec = ModelSpec("local-chat-completions", ADDRESS | {"timeout": 0}, "reader")
    with pytest.raises(InputError, match=r"timeout .* --reader_args"):
        check_spec(spec, shows_images=False)


def test_the_checks_and_the_keys_import_no_model_library():
    code = """
import sys, tellback.models.checks, tellback.models.keys, tellback.results.migration
print(*sys.modules.keys() & {"torch", "transformers", "lm_eval", "vllm"})
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""
