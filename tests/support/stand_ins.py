"""Scripted backends under the names of the real ones, and the `lm_eval` command in-process."""

import sys
from pathlib import Path

import lm_eval.models
from lm_eval.__main__ import cli_evaluate
from lm_eval.api.registry import model_registry
from lm_eval.tasks._index import TaskIndex

from support.models import ScriptedLM


def replace_back_ends(monkeypatch, script):
    """Returns the list that gathers every request."""
    seen = []

    class StandIn(ScriptedLM):
        def __init__(self, **_):
            super().__init__(script)
            self.seen = seen

    for name in ("hf", "hf-multimodal", "vllm", "vllm-vlm", "local-chat-completions"):
        monkeypatch.setitem(model_registry._objs, name, StandIn)
    return seen


def run_lm_eval(monkeypatch, *arguments):
    """Indexing the harness's own tasks would add twelve seconds to each call."""
    listed, built_in = TaskIndex._iter_yaml_files, Path(lm_eval.__file__).parent
    with monkeypatch.context() as patched:
        skipping = staticmethod(lambda root: [] if root.is_relative_to(built_in) else listed(root))
        patched.setattr(TaskIndex, "_iter_yaml_files", skipping)
        patched.setattr("lm_eval.evaluator.add_env_info", lambda _: None)  # it runs pip
        patched.setattr(sys, "argv", ["lm_eval", *map(str, arguments)])
        cli_evaluate()
