import gc
import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import settings

from support import REPOSITORY, data
from support.server import ChatServer, serving
from tellback.cli import main

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
if "PYTEST_XDIST_WORKER" in os.environ:  # or two test processes would fight over every core
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, os.cpu_count() // 2)))


def pytest_runtest_setup():
    """Releasing a model collects garbage, which need not walk through all of torch each time."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def private_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("TELLBACK_CACHE", str(tmp_path_factory.mktemp("cache")))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.delenv("TELLBACK_TIMED_LOG", raising=False)  # from a command run in this process


@pytest.fixture(scope="session")
def reference_data():
    if not os.environ.get("TELLBACK_TEST_DATA"):
        pytest.skip("TELLBACK_TEST_DATA does not name the reference data")
    return Path(os.environ["TELLBACK_TEST_DATA"])


@pytest.fixture
def captionqa(tmp_path):
    return data.write_captionqa(tmp_path / "captionqa")


@pytest.fixture
def encqa(tmp_path):
    return data.write_encqa(tmp_path / "encqa.parquet")


@pytest.fixture
def crai(tmp_path):
    return data.write_crai(tmp_path / "crai")


@pytest.fixture
def clips(tmp_path):
    return data.write_video(tmp_path)


@pytest.fixture
def suite(tmp_path):
    return data.write_suite(tmp_path / "data")


@pytest.fixture
def offline_wandb(tmp_path, monkeypatch):
    for name in ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    yield
    if wandb := sys.modules.get("wandb"):
        wandb.teardown()  # or the next test would log to this one's folder


@pytest.fixture
def serve():
    with ExitStack() as stack:

        def start(script):
            server = ChatServer(script)
            server.url = stack.enter_context(serving(server.handler()))
            return server

        yield start


@pytest.fixture
def cli(monkeypatch, capsys):
    """The command, in this process."""

    def invoke(*arguments):
        monkeypatch.setattr(sys, "argv", ["tellback", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            main()
        stdout, stderr = capsys.readouterr()
        return SimpleNamespace(returncode=ended.value.code, stdout=stdout, stderr=stderr)

    return invoke


@pytest.fixture
def isolated(monkeypatch):
    """The start of a command that runs in a network namespace, and can import `support`."""
    prefix = ["unshare", "--map-root-user", "--net"]
    if sys.platform != "linux" or subprocess.run([*prefix, "true"], capture_output=True).returncode:
        pytest.skip("Ray is tested only in a network namespace, and none can be made here")
    monkeypatch.setenv("PYTHONPATH", str(REPOSITORY / "tests"), prepend=os.pathsep)
    return prefix
