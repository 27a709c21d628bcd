import pyarrow as pa
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import parquet

from tellback import InputError
from tellback.tasks.options import Options
from tellback.utils.files.text import read_json, read_text, read_yaml
from tellback.utils.records import index_by_id, read_rows

CLEAN = "id\tcaption\tscore\n7\tسوق, قديم\t0.5\n8\tdhow\t1\n"
LINES = '{"id": 7, "caption": "سوق, قديم", "score": 0.5}\n'
LINES += '{"ID": 8.0, "caption": "dhow", "score": "1"}'


def read(path):
    rows = index_by_id(read_rows(path, ["id", "caption"]))
    return {name: (row.text("caption"), row.number("score")) for name, row in rows.items()}


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode(),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        f"\ufeff{CLEAN}".encode("utf-16-be"),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("\t", ";").replace("0.5", "0,5").encode(),
        CLEAN.replace("id\tcaption", " ID \tCaption").encode(),
        ("My results\n\n" + CLEAN.replace("\n8", "\n\t\t\n8")).encode(),
        'id,caption,score\n7,"سوق, قديم",0.5\n8,dhow,1'.encode(),
        'id, caption, score\n7, "سوق, قديم", 0.5\n8, dhow, 1'.encode(),
        f"```\n{CLEAN}```".encode(),
        LINES.encode(),
        f"[{LINES.replace(chr(10), ',')}]".encode("utf-16"),
    ],
)
@pytest.mark.parametrize("is_large", [False, True])
def test_every_form_gives_the_clean_rows(tmp_path, content, is_large):
    if is_large:  # it is then read in blocks
        encoding = {b"\xff\xfe": "utf-16-le", b"\xfe\xff": "utf-16-be"}.get(content[:2], "utf-8")
        content += (f"\n{' ' * 10_000}" * 410).encode(encoding)
    (path := tmp_path / "rows.json").write_bytes(content)
    assert read(path) == {"7": ("سوق, قديم", 0.5), "8": ("dhow", 1.0)}


def test_a_large_files_blocks_may_end_within_a_character_or_a_line_end(tmp_path):
    start = "id,score,caption\r\n7,1,"
    first = "a" * (2**20 - len(start) - 2)  # its line break straddles the end of the first megabyte
    second = "海" * 1_500_000
    text = f'{start}"{first}\r\nb"\r\n8,1,{second}\r\n'
    (path := tmp_path / "rows.csv").write_bytes(text.encode())
    assert read(path) == {"7": (f"{first}\nb", 1), "8": (second, 1)}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"id,caption,score\n7,a, b,0.5", "line 2.*4 cells.*3 columns"),
        (b'id,caption,score\n7,"a,0.5\n8,b,1', "quoted"),
        (b"id,caption,score\n7,a,high", "line 2.*'score'.*'high'"),
        (b"id,caption,score\n7,a,nan", "line 2.*'score'.*'nan'"),
        (b"id,caption,score\n7,a,1\n7,b,1", "line 3.*1 duplicate"),
        (b"id,text\n7,a", "no 'caption'"),
        (b"id,caption,caption\n7,a,b", "appears twice"),
        (b"PK\x03\x04sheet", "workbook"),
        (b"\x89PNG" + bytes(range(32)) * 9 + b"\xff", "not text"),
        (CLEAN.encode("utf-16-le"), "UTF-8"),
        (b'{"id": 7, "caption": "a", "score": 1}\n{"id": 8,', "line 2.*JSON"),
        (b'{"id": 7, "score": 1}', "line 1.*'caption'"),
        (b"[" * 100_000, "nested.*64"),
        (b"[" * 70 + b"]" * 70, "nested.*64"),
        (b"", "holds no rows"),
        (CLEAN.encode("utf-16")[:-1], "not text"),
        (b'{"doc_id": 0, "id": 7, "caption": "caf\xe9"}', "line 1.*UTF-8"),
        (b"PAR1broken", "damaged Parquet"),
    ],
)
def test_bad_files_are_named_with_their_cause(tmp_path, content, message):
    (path := tmp_path / "rows.csv").write_bytes(content)
    with pytest.raises(InputError, match=rf"rows\.csv.*{message}"):
        read(path)


def test_a_quote_in_an_unquoted_tsv_is_text(tmp_path):
    (path := tmp_path / "rows.tsv").write_text('id\tcaption\tscore\n1\t"Doha" at night\t1\n')
    assert read(path) == {"1": ('"Doha" at night', 1.0)}


def test_duplicate_json_keys_are_refused(tmp_path):
    (path := tmp_path / "captions.json").write_text('{"a": "x", "b": "y", "a": "z"}')
    with pytest.raises(InputError, match=r"1 duplicate.*: a\b"):
        read_json(path)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Un café très chaud à côté d’une crème brûlée", "cp1252"),
        ("El niño está en la montaña", "cp1252"),
        ("سوق قديم في مدينة الدوحة مع قوارب خشبية عند الغروب", "cp1256"),
        ("一只猫坐在窗户旁边的垫子上看着外面的街道", "gb18030"),
        ("Кошка сидит на подоконнике и смотрит на улицу", "cp1251"),
        ("猫が窓のそばに座って外を見ている", "cp932"),
        ("Kočka sedí u okna a dívá se na žlutý kůň před domem", "cp1250"),
        ("Żółty kot śpi na krześle przy oknie", "cp1250"),
        ("แมวนั่งอยู่ข้างหน้าต่าง", "cp874"),
    ],
)
def test_an_older_encoding_is_read_and_named(tmp_path, caplog, text, encoding):
    (path := tmp_path / "rows.csv").write_text(f"id,caption,score\n7,{text},1\n", encoding)
    assert read(path) == {"7": (text, 1.0)}
    name = {"cp932": "shift_jis"}.get(encoding, encoding.replace("cp", "windows-"))
    assert f"read as {name}" in caplog.text


@settings(max_examples=300)
@given(st.sampled_from(["", "A cat", 'charset="cp1251" ']), st.text("aé’“–°×🐪猫س→", min_size=1))
def test_utf_8_is_never_taken_for_another_encoding(tmp_path_factory, start, rest):
    text = f'{{"1": "{start}{rest}"}}'
    (path := tmp_path_factory.getbasetemp() / "short.json").write_text(text, "utf-8")
    assert read_text(path) == text


def test_a_parquet_file_with_a_damaged_column_name_is_named(tmp_path):
    parquet.write_table(
        pa.table({"id": ["a"], "caption": ["b"]}), path := tmp_path / "rows.parquet"
    )
    path.write_bytes(path.read_bytes().replace(b"caption", b"capt\x97on"))
    with pytest.raises(InputError, match="damaged Parquet file"):
        list(read_rows(path, ["id"]))


@pytest.mark.parametrize(
    "text",
    [
        "n: [y, no, 1e-4, 010, 1.10]",
        "base: &base {a: 1}\nmerged: {<<: *base, a: 2}",
        "a: {b:[1]}",
        "prompt: |\n \n  Describe it.\n",
    ],
)
def test_yaml_means_what_it_means_to_the_harness(tmp_path, text):
    (path := tmp_path / "task.yaml").write_text(text)
    assert read_yaml(path) == yaml.safe_load(text)


@pytest.mark.parametrize("first", ["model: hf", "<<: {model: hf}"])
def test_a_repeated_yaml_key_is_named_without_its_values(tmp_path, first):
    (path := tmp_path / "models.yaml").write_text(f"- {first}\n  key: sk-1\n  key: sk-2\n")
    with pytest.raises(InputError, match=r"line 3.*'key'.*twice") as raised:
        read_yaml(path)
    assert "sk-" not in str(raised.value)


class QuestionOptions(Options):
    question_column: str | None = None
    score_column: str | None = None


@pytest.mark.parametrize(
    "content",
    [
        "Title\nMy Prompt;question;mark\nWhy?;other;1,250\nHow?;other;0,5\n",
        '{"My Prompt": "Why?", "question": "other", "mark": 1.25}',
    ],
)
def test_an_option_names_a_column_in_place_of_the_usual_one(tmp_path, content):
    (path := tmp_path / "rows").write_text(content)
    options = QuestionOptions(question_column="myPrompt", score_column="mark")
    row = next(read_rows(path, ["question", "score"], options=options))
    assert (row.text("question"), row.number("score")) == ("Why?", 1.25)
    with pytest.raises(InputError, match=r"'marks'.*my_prompt.*score_column=COLUMN"):
        read_rows(path, ["question"], options=QuestionOptions(score_column="marks"))


@pytest.mark.parametrize("content", ["id,prompt\n1,Why?\n", '{"id": 1, "prompt": "Why?"}'])
def test_a_missing_column_lists_the_others_and_names_its_option(tmp_path, content):
    (path := tmp_path / "rows").write_text(content)
    with pytest.raises(InputError, match=r"'question'.*id, prompt.*question_column=COLUMN"):
        next(read_rows(path, ["question"], options=QuestionOptions())).text("question")
    with pytest.raises(InputError, match="id, prompt") as raised:
        next(read_rows(path, ["question"])).text("question")
    assert "--option" not in str(raised.value)
