from types import SimpleNamespace

import psutil

from tellback.utils import memory


def test_the_limit_of_a_slurm_job_counts_from_any_group_above(tmp_path, monkeypatch):
    (task := tmp_path / "job/task").mkdir(parents=True)
    for folder, limit in {task: "max", task.parent: "1000"}.items():
        (folder / "memory.max").write_text(f"{limit}\n")
        (folder / "memory.stat").write_text("anon 300\nfile 600\nshmem 100\n")
    (tmp_path / "own").write_text("0::/job/task\n")
    monkeypatch.setattr(memory, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(memory, "PROCESS_CGROUP_FILE", tmp_path / "own")
    for free, expected in {5000: 600, 200: 200}.items():  # cached files can be dropped
        monkeypatch.setattr(psutil, "virtual_memory", lambda n=free: SimpleNamespace(available=n))
        assert memory.available_memory() == expected
