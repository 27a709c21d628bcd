import json
import os
import pickle
import socket
import subprocess
import sys
import threading

import pytest

import tellback
from support import command, read_lines, tiny
from support.data import name_colors, read_colors
from tellback.workers.local import LocalWorker
from tellback.workers.team import Team

SERVED = "local-chat-completions"


def two_ranks(*arguments):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = ["--nproc_per_node", 2, "--master_addr", "127.0.0.1", "--master_port", port]
    return command(
        *launch, "-m", "tellback", *arguments, module="torch.distributed.run", timeout=300
    )


def stored_ids(path):
    return sorted(reply["id"] for batch in read_lines(path) for reply in batch)


def test_a_share_holds_whole_groups_and_its_own_pixels(captionqa, serve):
    shares, both_busy = [], threading.Barrier(2, timeout=30)

    class Remote(LocalWorker):
        def answer(self, job):
            dumped = pickle.dumps(job)
            assert str(captionqa).encode() not in dumped
            shares.append([request.id for request in job.requests.values()])
            if len(shares) <= 2:
                both_busy.wait()
            return super().answer(pickle.loads(dumped))

    models = {"model_args": serve(name_colors).args, "reader_args": serve(read_colors).args}
    result = tellback.run(
        "captionqa",
        model=SERVED,
        reader=SERVED,
        data=captionqa,
        workers=Team([Remote(), Remote()]),
        **models,
    )
    assert result["metrics"]["acc,official"] == 1
    assert sorted(shares[3:]) == [
        [f"{item}/0", f"{item}/1"] for item in ("emb_1", "nat_1", "nat_2")
    ]


@pytest.mark.real_model
def test_two_ranks_finish_what_one_began_with_the_same_replies(captionqa, tmp_path):
    reader = f"pretrained={tiny.text_model(tmp_path / 'model', 'qwen2')}"
    captions = captionqa / "captions.json"
    given = {
        "reader_args": reader,
        "data": captionqa,
        "captions": captions,
        "device": "cpu",
        "report": False,
        "options": {"allow_unfinished": True},  # a random reader names no option
    }
    alone = tellback.run("captionqa", output_path=tmp_path / "alone", **given)
    tellback.run("captionqa", output_path=tmp_path / "shared", limit=1, **given)
    done = two_ranks(
        *("run", "captionqa", "--reader_args", reader, "--data", captionqa, "--captions", captions),
        *("--device", "cpu", "--output_path", tmp_path / "shared", "--json", "--no_report"),
        *("--option", "allow_unfinished=true"),
    )
    assert done.returncode == 0, done.stderr
    assert done.stderr.count(f"Loading {tmp_path}") == 2
    assert read_lines(json.loads(done.stdout)["files"]["samples"]) == read_lines(
        alone["files"]["samples"]
    )
    assert stored_ids(tmp_path / "shared/replies/captionqa.jsonl") == stored_ids(
        tmp_path / "alone/replies/captionqa.jsonl"
    )


def test_one_rank_raising_ends_them_all(captionqa, tmp_path, monkeypatch):
    # Rank 1 cannot import the backend; rank 0 would wait on its server for minutes.
    (tmp_path / "sitecustomize.py").write_text(
        "import os, sys\n"
        "if os.environ.get('RANK') == '1':\n"
        "    sys.modules['lm_eval.models.openai_completions'] = None\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        server = (
            f"base_url=http://127.0.0.1:{silent.getsockname()[1]}/v1/chat/completions,timeout=600"
        )
        done = two_ranks(
            *("run", "captionqa", "--reader", SERVED, "--reader_args", server, "--data", captionqa),
            *("--captions", captionqa / "captions.json", "--output_path", tmp_path / "run"),
        )
    assert (done.returncode != 0, done.stdout) == (True, "")
    assert "needs a package" in done.stderr


def test_a_killed_ray_workers_items_are_redone_once(captionqa, tmp_path, isolated):
    line = [*isolated, sys.executable, "-m", "support.ray_scenario", captionqa, tmp_path / "run"]
    happened = json.loads(subprocess.check_output(line, timeout=400))
    assert len(happened["killed"]) == 1, happened["stderr"]
    assert "A worker died" in happened["stderr"]
    assert json.loads(happened["stdout"])["metrics"]["acc,official"] == 1
    assert stored_ids(tmp_path / "run/replies/captionqa_caption.jsonl") == [
        "emb_1",
        "nat_1",
        "nat_2",
    ]
    assert len(stored_ids(tmp_path / "run/replies/captionqa.jsonl")) == 6
