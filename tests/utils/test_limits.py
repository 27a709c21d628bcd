"""Small files that stand for far too much, under a cap of 2 GB on the command's memory."""

import resource
import zipfile

import pyarrow as pa
import pytest
from openpyxl import Workbook
from openpyxl.styles import Font
from pyarrow import parquet

from support import command
from tellback import InputError
from tellback.harness.task_file import read_task_files
from tellback.utils import limits
from tellback.utils.files.text import read_yaml
from tellback.utils.records import read_rows


def nested(form):
    levels = (form.format(n, ", ".join([f"*a{n - 1}"] * 9)) for n in range(1, 12))
    return "a0: &a0 {x: y}\n" + "\n".join(levels)


ALIASES = {
    "lists": nested("a{0}: &a{0} [{1}]"),
    "merges": nested("a{0}: &a{0} {{<<: [{1}]}}"),
    "itself": "a: &a [*a]",
}


def capped(*arguments):
    def cap():
        resource.setrlimit(resource.RLIMIT_AS, (2 << 30, 2 << 30))

    return command(*arguments, preexec_fn=cap)


@pytest.mark.parametrize("name", ALIASES)
def test_aliases_of_aliases_are_refused(tmp_path, name):
    (path := tmp_path / "task.yaml").write_text(ALIASES[name])
    with pytest.raises(InputError, match=r"task\.yaml.*aliases"):
        read_yaml(path)


@pytest.mark.parametrize("flag", ["--models", "--include_path"])
def test_the_command_refuses_them(encqa, tmp_path, flag):
    (path := tmp_path / "task.yaml").write_text(ALIASES["merges"])
    given = [flag, path if flag == "--models" else tmp_path, "--output_path", tmp_path / "run"]
    done = capped("run", "encqa", "--data", encqa, *given)
    assert (done.returncode, "2,000,000" in done.stderr) == (2, True)


def test_includes_of_includes_are_refused(tmp_path):
    for level in range(40):
        (tmp_path / f"{level}.yaml").write_text(f"include: [{level + 1}.yaml, {level + 1}.yaml]")
    (tmp_path / "40.yaml").write_text("task: x")
    with pytest.raises(InputError, match="100 files"):
        read_task_files(tmp_path / "0.yaml")


def workbook(path, formatted):
    book = Workbook()
    book.active.append(["id", "response", "remark"])
    book.active.append([7, "B"])
    for cell in formatted:
        book.active[cell].font = Font(bold=True)
    book.save(path)


@pytest.mark.parametrize("cell", ["F1048576", "XFD1", "XFD1048576"])
def test_a_distant_formatted_cell_is_nothing(tmp_path, cell):
    workbook(path := tmp_path / "rows.xlsx", [cell])
    rows = [row.fields for row in read_rows(path, ["id"])]
    assert rows == [{"id": "7", "response": "B", "remark": ""}]


def padded_workbook(path):
    with (
        zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
        archive.open("xl/sharedStrings.xml", "w") as part,
    ):
        for _ in range(300):
            part.write(b" " * 1_000_000)


def one_text_in_every_row(path):
    text = pa.DictionaryArray.from_arrays([0] * 5000, ["x" * 5_000_000])
    parquet.write_table(pa.table({"id": range(5000), "response": text}), path, store_schema=False)


def long_texts(path):
    texts = pa.chunked_array([["x" * 1_000_000]] * 300)
    table = pa.table({"id": range(300), "response": texts})
    parquet.write_table(table, path, compression="zstd", use_dictionary=False)


TOO_MUCH = [
    (padded_workbook, "250,000,000"),
    (lambda path: workbook(path, [f"XFD{n}" for n in range(1, 2000)]), "20,000,000 cells"),
    (one_text_in_every_row, "unpacks"),
    (long_texts, "unpacks"),
    (lambda path: parquet.write_table(pa.table({"id": pa.nulls(3_000_000)}), path), "000 rows"),
    (lambda path: path.write_text("id,response\n" + "1,A\n" * 2_000_001), "2,000,000 rows"),
    (lambda path: path.write_text("id,response\n" + "," * 21_000_000), "20,000,000 cells"),
    (lambda path: path.write_text('{"id": 1}\n' * 2_000_001), "2,000,000 rows"),
    (lambda path: path.write_text("[" + "{}," * 20_000_000 + "{}]"), "20,000,000 cells"),
]


@pytest.mark.parametrize(("write", "message"), TOO_MUCH)
def test_a_file_past_a_limit_is_refused(encqa, tmp_path, write, message):
    write(path := tmp_path / "replies")
    done = capped("score", "encqa", "--predictions", path, "--data", encqa)
    assert (done.returncode, message in done.stderr) == (2, True), done.stderr


@pytest.mark.parametrize(
    ("limit", "text", "message"),
    [
        ("CELL_CHARACTERS", "id\n" + "x" * 21, r"line 2: .*\b20\b"),
        ("TEXT_BYTES", '["' + "x" * 21 + '"]', "20 bytes"),
    ],
)
def test_too_long_a_text_is_refused(tmp_path, monkeypatch, limit, text, message):
    monkeypatch.setattr(limits, limit, 20)
    (path := tmp_path / "rows").write_text(text)
    with pytest.raises(InputError, match=message):
        read_rows(path, ["id"])
