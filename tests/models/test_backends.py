import subprocess
import sys

import pytest

from tellback import InputError
from tellback.models.backends import backend_of
from tellback.models.checks import check_spec, video_mode_for
from tellback.models.generation import Decoding
from tellback.models.spec import ModelSpec

ADDRESS = {"base_url": "http://127.0.0.1:1/v1/chat/completions"}  # nothing is sent to it


@pytest.mark.parametrize(
    ("name", "kind", "takes_images"),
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
def test_the_harnesss_classes_are_known_by_their_names(name, kind, takes_images):
    spec = ModelSpec(name)
    assert type(spec.backend_kind).__name__ == kind
    assert spec.backend_kind.takes_images(spec) == takes_images


def test_a_server_gets_a_video_only_on_request():
    spec = ModelSpec("local-chat-completions", ADDRESS)
    modes = [video_mode_for(spec, asked) for asked in ("auto", "native")]
    assert modes == ["timed_frames", "native"]


def test_an_object_that_is_no_model_is_refused():
    with pytest.raises(InputError, match="The model is a dict"):
        check_spec(ModelSpec({}), shows_images=False)
    assert backend_of(None).stock_video_mode("auto") == "timed_frames"


def test_a_value_out_of_range_is_named_with_what_to_give():
    with pytest.raises(InputError, match=r"max_gen_toks is 0\. Give a whole number above 0"):
        Decoding.parse({"max_tokens": 0})
    with pytest.raises(InputError, match=r"temperature is 'hot'\. Give a number of 0 or more"):
        Decoding.parse({"temperature": "hot"})
    spec = ModelSpec("local-chat-completions", ADDRESS | {"timeout": 0}, "reader")
    with pytest.raises(InputError, match=r"timeout is 0 in --reader_args\. Give a number of sec"):
        check_spec(spec, shows_images=False)


def test_the_kinds_and_the_keys_import_no_model_library():
    code = """
import sys, tellback.models.checks, tellback.models.keys, tellback.results.migration
print(*sys.modules.keys() & {"torch", "transformers", "lm_eval", "vllm"})
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""
