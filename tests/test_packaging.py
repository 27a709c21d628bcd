import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from graphlib import TopologicalSorter
from pathlib import Path

import grimp

from support import REPOSITORY, command


def test_shared_code_may_not_import_a_benchmark(tmp_path):
    shutil.copytree(REPOSITORY / "src/tellback", tmp_path / "tellback")
    with (tmp_path / "tellback/analysis/comparison.py").open("a") as source:
        source.write("from tellback.tasks.encqa import data\n")
    linter = [Path(sys.executable).with_name("lint-imports"), "--no-cache", "--config"]
    done = subprocess.run(
        [*linter, REPOSITORY / "pyproject.toml"], cwd=tmp_path, capture_output=True
    )
    assert b"import a benchmark BROKEN" in done.stdout


def test_the_wheel_holds_every_file_of_the_tree(tmp_path):
    source = tmp_path / "source"
    clutter = shutil.ignore_patterns(
        ".*", "__pycache__", "*.egg-info", "build", "tests", "tellback-demo"
    )
    shutil.copytree(REPOSITORY, source, symlinks=True, ignore=clutter)
    expected = {
        f"tellback/{path.relative_to(base)}"
        for folder, base in [("src/tellback", "src/tellback"), ("tasks", "."), ("utils", ".")]
        for base in [source / base]
        for path in (source / folder).rglob("*")
        if path.is_file()
    }
    done = command("--wheel", "--outdir", tmp_path, source, module="build")
    assert done.returncode == 0, done.stderr
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == expected


def test_every_dependency_has_a_test_on_the_newest_python():
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    required = {re.match(r"[\w.-]+", line)[0] for line in project["dependencies"]}
    lines = (REPOSITORY / "tests/library_tests.txt").read_text().splitlines()
    tested = {name for line in lines for name in line.partition("  # ")[2].split()}
    assert required - tested == set()


def test_no_module_is_in_an_import_cycle():
    graph = grimp.build_graph("tellback", cache_dir=None)  # which counts every import statement
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    assert len(list(TopologicalSorter(imports).static_order())) == len(imports) > 300
