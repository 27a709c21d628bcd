"""The benchmark answers, and EncQA through captions."""

import base64

import pytest

import tellback
from support import write_json, write_lines
from support.claims import captioner, field, models, read, values, write_questions
from support.clips import write_clip
from support.data import BLUE, RED, name_colors, png
from support.models import ScriptedLM, stock
from tellback import InputError


@pytest.fixture
def questions(tmp_path):
    return write_questions(tmp_path / "set")


def marked(tmp_path, truth, reply, **options):
    data = write_lines(tmp_path / "q.jsonl", [{"id": "a", "question": "What?", "answer": truth}])
    replies = write_json(tmp_path / "r.json", {"a/0": reply})
    return values(tellback.score("answers", replies, data=data, options=options))["acc"]


def test_a_misspelt_label_is_refused_and_other_columns_are_not(tmp_path):
    def score(*columns):
        row = {"id": "a", "question": "What?", "answer": "red"} | dict.fromkeys(columns, "x")
        data, replies = write_lines(tmp_path / "q.jsonl", [row]), {"a/0": "red"}
        return tellback.score("answers", write_json(tmp_path / "r.json", replies), data=data)

    assert values(score("subcategory", "category_id", "l2-category", "main"))["acc"] == 1
    with pytest.raises(InputError, match=r"line 1.*'categories'.*'category'"):
        score("categories")


@pytest.mark.parametrize(
    ("truth", "reply", "mark"),
    [
        ("The red car", "red car.", 1),
        ("red car", "**Answer:** A red car", 1),
        ("red car", "not a red car", 0),
        (["cab", "taxi"], "Taxi", 1),
        ("['cab', 'taxi']", "taxi", 1),
        ("[0, 5]", "5", 0),
        (100, "about 100", 1),
        (21, "22", 0),
        (1492, "1475", 0),
        ("21.0", "22", 0),
        (100.5, "about 105", 1),
        (100.5, "105.6", 0),
        ("दिन", "दान", 0),
        ("दिन", "दिन।", 1),
        ("ข้าว", "ข่าว", 0),
        ("red", "<answer>red</answer>", 1),
        ("red", "So it is \\boxed{Red}", 1),
        ("True", "yes", 1),
        ("FALSE", "No, it is not.", 1),
        ("yes", "True.", 1),
        ("True", "no", 0),
        ("10 years", "10", 1),
        ("10 years", "ten", 1),
        ("10 years", "11", 0),
        ("10 years", "10 months", 0),
        ("10 million", "10", 0),
        ("5 March", "5", 0),
        ("0", "0.01", 0),
        ("1,200", "1200", 1),
        ("45%", "45 %", 1),
        ("2", "Two", 1),
        ("two dogs", "2 dogs", 1),
        ("-5", "5", 0),
        ("1.5", "15", 0),
        ("2019", "2020", 0),
        ("A", "a", 1),
        ("vitamin A", "vitamin", 0),
        ("C++", "C", 0),
        (True, "Yes, it is.", 1),
        ("no", "No idea", 0),
        ("no", "No, the caption does not say.", 0),
        ("$5", "€5", 0),
        ("$5", "5 euros", 0),
        ("unanswerable", "unknown", 1),
        ("0", "None", 1),
        ("red", "It is red.", 1),
        ("unknown", "Unknown", 1),
        ("红色", "红色。", 1),
    ],
)
def test_the_rule_marks_an_answer(tmp_path, truth, reply, mark):
    assert marked(tmp_path, truth, reply) == mark


def test_the_options_change_the_rule(tmp_path):
    assert marked(tmp_path, "sitting", "Kitten", grading="anls") == pytest.approx(4 / 7)
    assert marked(tmp_path, "abcd", "abxy", grading="anls") == 0
    assert marked(tmp_path, "1000", "1900", grading="anls") == 0
    assert marked(tmp_path, "no", "not", grading="anls") == 0
    assert marked(tmp_path, 20, "21", tolerance=0.05) == 1
    assert marked(tmp_path, 2019, "2020", tolerance=0.05) == 0
    assert marked(tmp_path, 20.5, "21", tolerance=0) == 0
    with pytest.raises(InputError, match="comes from answers_graded"):
        marked(tmp_path, "a", "a", grading="reader")


@pytest.mark.parametrize(
    ("grading", "task"),
    [(None, "answers_graded"), ("rule", "answers"), ("reader", "answers_graded")],
)
def test_a_run_gives_one_score_with_its_controls(questions, tmp_path, grading, task):
    options = {"grading": grading, "blind": True, "direct": True, "word_limits": [3]}
    result = tellback.run(
        "answers", data=questions, options=options, output_path=tmp_path / "run", **models()
    )
    assert (result["task"], values(result)["acc"], values(result)["cannot"]) == (task, 0.5, 0.25)
    board = tellback.table(tmp_path / "run", columns=["headline"])
    cells = zip(board["columns"], board["rows"][0]["cells"], strict=True)
    assert {column["key"]: cell["value"] for column, cell in cells} == {
        f"{task} {name}": value
        for name, value in {
            "acc": 0.5,
            "direct": 0.5,
            "3 words": 0.25,
            "blind": 0.25,
            "words": 12,
        }.items()
    }


def test_the_reader_grades_what_the_rule_cannot_and_never_an_abstention(questions, tmp_path):
    def wordy(seen):
        if "Given answer" in seen.text:
            return "Correct" if "unknown" in seen.text else read(seen)
        return f"I would say {said}" if (said := read(seen)) != "unknown" else said

    settings = {"data": questions, "output_path": tmp_path / "run"}
    ruled = tellback.run("answers", task="answers", **settings, **models(reader=wordy))
    assert values(ruled)["acc"] == 0
    assert "9 of 12 text answers count as wrong" in " ".join(ruled["notes"])
    used = models(reader=wordy)
    graded = tellback.run("answers", options={"grading": "reader"}, **settings, **used)
    assert values(graded)["acc"] == 0.5
    assert ["Given answer" in seen.text for seen in used["reader"].seen] == [True] * 12


def graded(tmp_path, pairs, grade):
    """Runs pairs of a right answer and the reader's. Returns the result and what was graded."""
    rows = [{"id": f"p{n}", "question": "What?", "answer": pair[0]} for n, pair in enumerate(pairs)]
    reader = ScriptedLM(lambda s: grade(s) if "Given answer" in s.text else field(s, "Caption"))
    captions = {f"p{n}": pair[1] for n, pair in enumerate(pairs)}
    given = {"data": rows, "captions": captions, "output_path": tmp_path / "run"}
    result = tellback.run("answers", reader=reader, **given)
    return result, [field(s, "Given answer") for s in reader.seen if "Given answer" in s.text]


def test_by_default_the_reader_grades_only_the_text_that_the_rule_does_not_match(tmp_path):
    right = [("red", "bright red"), ("red", "The car is red."), ("red", "Red"), (True, "yes")]
    wrong = [("red", "blue"), (21, "22"), ("yes", "no"), ("red", "unknown"), ("3 years", "4")]
    result, asked = graded(tmp_path, right + wrong, read)
    assert values(result)["acc"] == pytest.approx(4 / 9)
    assert sorted(asked) == ["The car is red.", "blue", "bright red"]
    assert tellback.score("answers", tmp_path / "run", task="answers_graded")["n"] == 9


def test_a_number_in_other_terms_is_left_to_the_reader(tmp_path):
    pairs = [
        ("$5", "5 cents"),
        (24, "two dozen"),
        ("50%", "0.5"),
        (12, "12A"),
        (3, "2 men and a boy"),
    ]
    _, asked = graded(tmp_path, [*pairs, (3, "There are 4 men.")], read)
    assert {given for _, given in pairs} <= set(asked)
    assert "There are 4 men." not in asked


def test_a_set_that_the_rule_decides_needs_no_grade(tmp_path):
    result, asked = graded(tmp_path, [(1, "1"), (2, "3")], read)
    assert (values(result)["acc"], asked) == (0.5, [])


def test_a_run_that_needed_no_grade_compares_with_one_that_did(questions, tmp_path):
    reader = {"reader": ScriptedLM(read), "reader_args": "model=r,enable_thinking=True"}
    for name, rest in {"exact": "shape is square.", "wrong": "shape is round."}.items():
        used = models(captioner(rest)) | reader | {"model_args": f"model={name}"}
        tellback.run("answers", data=questions, output_path=tmp_path / name, **used)
    assert tellback.compare(tmp_path / "wrong", tmp_path / "exact")["pairs"][0]["diff"] == 0.25


@pytest.mark.parametrize("grade", ["correct", "incorrect"])
def test_a_reader_that_grades_everything_alike_gives_no_accuracy(tmp_path, grade):
    result, _ = graded(tmp_path, [("red", "bright red"), ("red", "blue")], lambda _: grade)
    assert values(result)["acc"] is None
    assert "No value is given for acc, because the reader fails a test" in " ".join(result["notes"])


def test_a_sweep_grades_an_answer_once(questions, tmp_path):
    rests = ["shape is square.", "shape is square. mood is calm.", "shape is round."]
    tellback.run(
        "answers",
        data=questions,
        model=[ScriptedLM(captioner(rest)) for rest in rests],
        model_args=[{"model": name} for name in "abc"],
        reader=(reader := ScriptedLM(read)),
        options={"grading": "reader"},
        output_path=tmp_path / "run",
    )
    assert sum("Given answer" in seen.text for seen in reader.seen) == 12 + 0 + 3


def test_each_benchmark_takes_its_part_of_a_vlmevalkit_file(tmp_path):
    image = base64.b64encode(png(RED)).decode()
    (file := tmp_path / "set.tsv").write_text(
        "index\tquestion\tA\tB\tanswer\timage\n"
        f"1\tWhich colour?\tred\tblue\tA\t{image}\n2\tWhich shape?\t\t\tsquare\t1\n"
    )
    result = tellback.run("answers", data=file, **models())
    assert (result["n"], values(result)["acc"]) == (1, 1)
    assert "1 of 2 questions have choices" in " ".join(result["notes"])
    lettered = tellback.run("captionqa", data=file, **models(reader=lambda _: "A"))
    assert "`tellback run answers` asks the open questions" in " ".join(lettered["notes"])


@pytest.fixture
def vdc(tmp_path):
    (folder := tmp_path / "vdc/post_eval").mkdir(parents=True)
    asked = [{"question": "Which colour?", "answer": "red", "category": "anything"}]
    for name, color in {"Clip-A": RED, "clipB": BLUE}.items():
        write_clip(folder / f"{name}.mp4", [(color, 500)])
    write_lines(folder / "short.jsonl", [{"Clip-A": asked}, {"clipB": asked}])
    write_lines(folder / "camera.jsonl", [{"Clip-A": asked}, {"clipB": asked}, {"Clip-A": asked}])
    return folder.parent


def test_vdc_has_a_caption_for_each_kind_and_is_graded_by_the_reader(vdc):
    used = models()
    result = tellback.run("answers", data=vdc, options={"frames": 1}, **used)
    assert (result["title"], result["n"]) == ("answers_graded (on VDC's data)", 5)
    assert values(result)["acc_category_camera"] == pytest.approx(2 / 3)
    assert sum("camera work" in seen.text for seen in used["model"].seen) == 2
    sample = tellback.run("answers", data=vdc, limit=1, **(used := models()))
    assert len(used["model"].seen) == 2
    assert "a sample of 1 of the 2 clips" in " ".join(sample["notes"])


def test_one_kind_of_vdc_takes_captions_by_clip(vdc, tmp_path):
    given = {"data": vdc, "reader": ScriptedLM(read), "output_path": tmp_path / "run"}
    captions = {"Clip-A": "colour is red.", "clipB": "colour is red."}
    for kind, count in (("short", 2), ("camera", 3)):
        assert tellback.run("answers", split=kind, captions=captions, **given)["n"] == count
    titles = {column["title"] for column in tellback.table(tmp_path / "run")["columns"]}
    assert {title.rpartition(" ")[2] for title in titles} == {"short", "camera"}
    with pytest.raises(InputError, match="Unknown split 'long'"):
        tellback.run("answers", split="long", captions=captions, **given)


@pytest.mark.parametrize("grading", ["rule", "reader"])
def test_the_reader_can_be_audited(questions, grading):
    captions = {f"{c}.png": f"colour is {c}. size is small." for c in ("red", "green", "blue")}
    audit = tellback.audit_reader(
        "answers",
        data=questions,
        captions=write_json(questions.with_name("c.json"), captions),
        reader=ScriptedLM(read),
        options={"grading": grading},
    )
    accuracy = audit["readers"][0]["accuracy"]
    assert [accuracy[kind]["value"] for kind in ("true", "empty", "swapped")] == [0.5, 0, 0.25]


def test_an_audited_reader_grades_with_the_settings_of_a_run(questions):
    captions = {f"{c}.png": f"colour is {c}." for c in ("red", "green", "blue")}
    reader = ScriptedLM(read)
    tellback.audit_reader(
        "answers",
        data=questions,
        captions=write_json(questions.with_name("c.json"), captions),
        reader=reader,
        reader_gen_kwargs={"max_gen_toks": 77, "answers": {"max_gen_toks": 55}},
        options={"grading": "reader"},
    )
    limits = {("Given answer" in s.text, s.settings["max_gen_toks"]) for s in reader.seen}
    assert limits == {(False, 55), (True, 77)}


def test_the_stock_command_answers_from_captions(questions):
    captions = {f"{c}.png": "shape is square." for c in ("red", "green", "blue")}
    file = write_json(questions.with_name("c.json"), captions)
    options = {"data": str(questions), "captions": str(file)}
    assert stock("answers", ScriptedLM(read), options)[0]["acc,flexible"] == 0.25


def test_encqa_is_read_through_one_caption_of_each_chart(encqa, captionqa):
    def reader(seen):
        return {"red": "B", "green": "100", "blue": "star, cross"}.get(seen.text.split('"')[1], "A")

    used = models(name_colors, reader)
    result = tellback.run("encqa", task="encqa_from_caption", data=encqa, **used)
    assert (result["title"], len(used["model"].seen)) == ("EncQA read through captions", 3)
    assert values(result)["acc"] == 3 / 6
    # Its options are not those of the plain task.
    both = {"data": {"captionqa": captionqa, "encqa": encqa}, "options": {"word_limits": 5}}
    results = tellback.run(
        ["captionqa", "encqa"],
        captions=captionqa / "captions.json",
        **both,
        **models(lambda _: "A", lambda _: "A"),
    )
    assert ["controls" in result for result in results] == [True, False]


def test_the_controls_run_on_a_sample(tmp_path):
    given = {"data": write_questions(tmp_path), "options": {"blind": True, "direct": True}}
    result = tellback.run("answers", limit=2, **given, **models())
    # The blind reader always guesses the shape, and the model gives the colour and the shape.
    scores = {name: control["value"] for name, control in result["controls"].items()}
    assert (result["n"], scores) == (8, {"blind": 1 / 4, "direct": 2 / 4})
