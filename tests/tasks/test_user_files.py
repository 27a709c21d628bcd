"""Encodings, id columns and VLMEvalKit's references, through the public functions."""

import base64
import json
import tracemalloc

import pytest

import tellback
from support import read_lines, write_lines
from support.data import BLUE, RED, answer_anything, judge, png, write_crai
from support.models import ScriptedLM
from tellback import InputError
from tellback.tasks.registry import Registry

TEXTS = {
    "cp1251": ("windows-1251", "Кошка сидит на подоконнике и смотрит на улицу", "Кошка"),
    "cp932": ("shift_jis", "猫が窓のそばに座って外を見ている", "猫が窓のそばに座って外を見ている"),
    "cp1250": ("windows-1250", "Żółty kot śpi na krześle przy oknie", "Żółty"),
}
RUSSIAN = TEXTS["cp1251"][1]


def guesses(result):
    notes = (note for note in result["typed_notes"] if note["kind"] == "guessed_encoding")
    return {n["facts"]["file"]: (n["facts"]["encoding"], n["examples"][0]) for n in notes}


@pytest.fixture
def sheet(tmp_path):
    rows = "".join(f"{name},Which?,red,blue,A\n" for name in ("x7", "x8"))
    (path := tmp_path / "set.csv").write_text("id,question,A,B,answer\n" + rows)
    return path


@pytest.mark.parametrize("encoding", TEXTS)
def test_a_guess_at_questions_and_captions_stays_with_the_run(tmp_path, encoding):
    name, text, word = TEXTS[encoding]
    (tmp_path / "set.csv").write_text(f"id,question,A,B,answer\n1,{text},red,blue,A", encoding)
    (tmp_path / "said.csv").write_text(f"id,caption\n1,{text}", encoding)
    given = {"data": tmp_path / "set.csv", "captions": tmp_path / "said.csv"}
    reader = ScriptedLM()
    result = tellback.run("captionqa", reader=reader, output_path=tmp_path / "run", **given)
    assert reader.seen[0].text.startswith(f"Caption:\n{text}\n\nQuestion:\n{text}\n")
    expected = dict.fromkeys(["set.csv", "said.csv"], (name, f'"{word}"'))
    assert guesses(result) == guesses(tellback.score("captionqa", tmp_path / "run")) == expected


def test_a_guess_at_predictions_is_noted(sheet, tmp_path):
    (path := tmp_path / "replies.csv").write_text(f"id,response\nx7/0,{RUSSIAN}\nx8/0,A", "cp1251")
    result = tellback.score("captionqa", path, data=sheet)
    assert guesses(result) == {"replies.csv": ("windows-1251", '"Кошка"')}
    path.write_text(path.read_text("cp1251"), "utf-16")
    assert guesses(tellback.score("captionqa", path, data=sheet)) == {}


def test_a_guess_at_a_taxonomy_is_noted(captionqa, tmp_path):
    (path := tmp_path / "aspects.json").write_text(f'{{"{RUSSIAN}": []}}', "cp1251")
    models = {"model": (lm := ScriptedLM(answer_anything)), "reader": ScriptedLM()}
    result = tellback.run("captionqa", data=captionqa, options={"taxonomy": path}, **models)
    assert lm.seen[0].text.endswith(f"- {RUSSIAN}")
    assert guesses(result) == {"aspects.json": ("windows-1251", '"Кошка"')}


def test_a_guess_at_crai_tables_is_noted_by_a_run_and_a_calibration(crai):
    write_crai(crai, "train", photos=range(4, 14))
    for split in ("train", "dev"):
        table = crai / split / "captions.tsv"
        header, *rows = table.read_text().splitlines()
        table.write_text(
            "\n".join([f"{header}\tnote", *(f"{r}\t{RUSSIAN}" for r in rows)]), "cp1251"
        )
    expected = {"captions.tsv": ("windows-1251", '"Кошка"')}
    assert guesses(tellback.run("crai", model=ScriptedLM(judge), data=crai)) == expected
    train, dev = (crai / split / "gold_human.tsv" for split in ("train", "dev"))
    assert guesses(tellback.calibrate(data=crai, train=train, apply=dev)) == expected


def test_a_guess_at_a_models_file_is_noted(serve, encqa, tmp_path):
    entry = f"model_args: {serve(answer_anything).args}"
    (path := tmp_path / "models.yaml").write_text(f"# {RUSSIAN}\n- {entry}", "cp1251")
    given = {"model": "local-chat-completions", "output_path": tmp_path / "run"}
    result = tellback.run("encqa", data=encqa, models=path, **given)
    assert guesses(result) == {"models.yaml": ("windows-1251", '"Кошка"')}


def test_a_run_record_is_never_guessed_at(encqa, tmp_path):
    tellback.run("encqa", model=ScriptedLM(), data=encqa, output_path=tmp_path / "run")
    record = tmp_path / "run/run.json"
    record.write_bytes(record.read_bytes().replace(b"encqa.parquet", b"encq\xe4.parquet"))
    with pytest.raises(InputError, match=r"run\.json: is damaged"):
        tellback.table(tmp_path / "run")


@pytest.mark.parametrize(
    "text",
    [
        "image_id,caption\nx8,second\nx7,first",
        "file_id,caption\nx8,second\nx7,first",
        "caption;Picture\nsecond;x8\nfirst;x7",
        ",model,name,caption\n0,m,x8,second\n1,m,x7,first",
        "id,image_id,caption\n1,x8,second\n2,x7,first",
        '[{"image_id": "x8", "caption": "second"}, {"image_id": "x7", "caption": "first"}]',
    ],
)
def test_the_id_column_is_the_one_that_holds_the_ids(sheet, tmp_path, text):
    (path := tmp_path / "said.txt").write_text(text)
    result = tellback.run(
        "captionqa", data=sheet, captions=path, reader=ScriptedLM(), output_path=tmp_path / "run"
    )
    docs = (row["doc"] for row in read_lines(result["files"]["samples"])[:2])
    assert {d["cluster"]: d["inputs"]["caption"] for d in docs} == {"x7": "first", "x8": "second"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b,caption\nx7,x8,first\nx8,x7,second", "'a'.*'b'.*both"),
        ("image_id,caption\ny1,first\ny2,second", "y1, y2"),
    ],
)
def test_an_id_column_in_doubt_is_refused(sheet, tmp_path, text, message):
    (path := tmp_path / "said.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        tellback.run("captionqa", data=sheet, captions=path, reader=ScriptedLM())


def test_row_numbers_are_not_taken_for_ids(encqa, tmp_path):
    def score(column):
        rows = [{column: number, "response": "B"} for number in range(6)]
        return tellback.score("encqa", write_lines(tmp_path / "r.jsonl", rows), data=encqa)

    assert score("question_id")["n"] == 6
    with pytest.raises(InputError, match="'id'"):
        score("row")


def test_a_vlmevalkit_image_may_name_a_later_row(tmp_path):
    red, blue = (base64.b64encode(png(color)).decode() for color in (RED, BLUE))
    rows = [(1, "4", "B"), (2, red, "A"), (3, "2.0", "A"), (4, blue, "B")]
    lines = [f"{index}\tWhich?\tred\tblue\t{right}\t{image}\n" for index, image, right in rows]
    (path := tmp_path / "set.tsv").write_text(
        "index\tquestion\tA\tB\tanswer\timage\n" + "".join(lines)
    )
    models = {"model": ScriptedLM(answer_anything), "reader": ScriptedLM(answer_anything)}
    result = tellback.run("captionqa", data=path, output_path=tmp_path / "run", **models)
    assert (result["n"], result["metrics"]["acc,official"]) == (4, 1)
    assert json.loads((tmp_path / "run/captions.json").read_text()) == {"4": "blue", "2": "red"}


@pytest.mark.parametrize("form", ["tsv", "quoted", "jsonl"])
def test_a_files_images_are_not_held(tmp_path, form):
    with (path := tmp_path / "large").open("w", encoding="cp1251") as file:
        file.write("index\tquestion\tA\tB\tanswer\timage\n" * (form != "jsonl"))
        for index in range(200):
            image = base64.b64encode(png(RED) + bytes([index]) * 225_000).decode()
            row = dict(index=index, question=RUSSIAN, A="red", B="blue", answer="A", image=image)  # noqa: C408
            cells = (f'"{cell}"' if form == "quoted" else str(cell) for cell in row.values())
            print(json.dumps(row) if form == "jsonl" else "\t".join(cells), file=file)
    task = Registry().find("captionqa").get_task()
    tracemalloc.start()
    docs = task.load_documents(task.options(data=str(path)), inputs=False)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert [doc["question"] for doc in docs] == [RUSSIAN] * 200
    assert peak < path.stat().st_size / 3
