import shutil
import zipfile

from support import REPOSITORY, command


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
