import json
import os
import shutil
import sys
from functools import wraps

import pytest
from lm_eval.api.registry import model_registry
from lm_eval.models.huggingface import HFLM

import tellback
from support import plain, read_lines, replies_of, tiny
from support.vllm import IS_INSTALLED, STAND_IN


@pytest.fixture(scope="session")
def _qwen(tmp_path_factory):
    return tiny.vision_model(tmp_path_factory.mktemp("qwen"), "qwen2_5_vl")


@pytest.fixture
def qwen(_qwen, tmp_path):
    """The folder of a tiny Qwen2.5-VL, which a test may change."""
    return shutil.copytree(_qwen, tmp_path / "base")


class Captioner:
    def __init__(self, data, folder):
        self.data, self.folder, self.loads = data, folder, []

    def run(self, args, **more):
        given = {"data": self.data, "gen_kwargs": "max_gen_toks=6", "output_path": self.folder}
        return tellback.run("captionqa_caption", model_args=f"pretrained={args}", **given | more)

    def gives_those_of(self, args, model, processor, /, **more):
        """Whether the captions are those of a model in memory, and draw no note on the model."""
        result = self.run(args, **more)
        assert {note["kind"] for note in result["typed_notes"]} <= {"cut_off"}
        return replies_of(result) == plain.captions((model, processor), self.data, 6)

    def refusal(self, args, **more):
        """The message with which it is refused before any model loads."""
        self.loads.clear()
        with pytest.raises(tellback.InputError) as raised:
            self.run(args, **more)
        assert self.loads == []
        return str(raised.value)

    @property
    def record(self):
        return json.loads((self.folder / "run.json").read_text())["tasks"]["captionqa_caption"]


@pytest.fixture
def captioner(captionqa, tmp_path, monkeypatch):
    captioner, construct = Captioner(captionqa, tmp_path / "run"), HFLM.__init__

    @wraps(construct)
    def record_load(self, pretrained, *args, **kwargs):
        captioner.loads.append(pretrained)
        construct(self, pretrained, *args, **kwargs)

    monkeypatch.setattr(HFLM, "__init__", record_load)
    return captioner


@pytest.fixture
def events(tmp_path, monkeypatch):
    """Makes vLLM importable here and in child processes. Gives the stand-in's log by kind."""
    if IS_INSTALLED:
        from vllm.platforms import current_platform

        if not current_platform.device_type:
            pytest.skip("this build of vLLM has no device here")
        yield None
        return
    (record := tmp_path / "site/vllm-0.35.0.dist-info").mkdir(parents=True)
    (record / "METADATA").write_text("Name: vllm\nVersion: 0.35.0\n")
    for folder in (STAND_IN, record.parent):
        monkeypatch.syspath_prepend(folder)
        monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
    monkeypatch.setenv("VLLM_STAND_IN_LOG", str(log := tmp_path / "vllm.log"))
    log.touch()
    import lm_eval.models  # noqa: F401

    monkeypatch.setattr(model_registry, "_objs", dict(model_registry._objs))
    yield lambda kind: [row for row in read_lines(log) if row["event"] == kind]
    for name in [name for name in sys.modules if name.partition(".")[0] == "vllm"]:
        del sys.modules[name]
