"""The benchmark prism."""

import pytest
from pytest import approx

import tellback
from support import write_json
from support.data import name_colors
from support.logs import get_values
from support.mixed import read, write_tsv
from support.models import ScriptedLM, stock
from support.stand_ins import replace_back_ends
from tellback import InputError


def caption_or_read(seen):
    return read(seen) if "Question: " in seen.text else name_colors(seen)


def run(data, reader=None, model=None, **settings):
    models = {"model": model or ScriptedLM(caption_or_read), "reader": reader or ScriptedLM(read)}
    names = {"model_args": "model=captioner", "reader_args": "model=reader"}
    return tellback.run("prism", data=data, **models, **names, **settings)


def get_accuracy(result):
    return result["metrics"]["acc,flexible"]


@pytest.fixture
def tsv(tmp_path):
    return write_tsv(tmp_path / "Mixed.tsv")


def test_both_kinds_of_question_give_one_accuracy(tsv):
    model, reader = ScriptedLM(name_colors), ScriptedLM(read)
    result = run(tsv, reader, model)
    assert (result["n"], get_accuracy(result)) == (6, approx(4 / 6))
    assert result["title"] == "Mixed (prism, tellback's prompts)"
    assert len(model.seen) == 2
    assert not any(seen.colors for seen in reader.seen)
    graded = [seen.text for seen in reader.seen if "Name the shade" in seen.text][1:]
    assert [text.split("shade.")[1] for text in graded] == [
        '\nRight answer: "blue"\nGiven answer: "deep blue"'
    ]
    assert not any("Given answer" in s.text and "Which colour?" in s.text for s in reader.seen)


def test_options_keep_their_order_and_get_no_addition(tsv):
    run(tsv, reader := ScriptedLM(read))
    (text,) = (seen.text for seen in reader.seen if "Hint" in seen.text)
    assert text.endswith(
        "\n\nQuestion: Hint: Look.\nWhich colour?\nOptions:\nA. red\nB. green\nC. blue\n"
        "Reply with the letter of the best option alone."
    )


@pytest.mark.parametrize(("grading", "right"), [("rule", 3), ("anls", 3), ("reader", 4)])
def test_open_answers_are_marked_as_in_answers(tsv, grading, right):
    result = run(tsv, reader := ScriptedLM(read), options={"grading": grading})
    grades = [seen for seen in reader.seen if "Given answer" in seen.text]
    assert len(grades) == (3 if grading == "reader" else 0)
    assert get_accuracy(result) == approx(right / 6)


def test_a_reply_that_picks_no_option_is_wrong_and_counted(tsv):
    result = run(tsv, ScriptedLM(lambda s: "Hard to say." if "Hint" in s.text else read(s)))
    assert (result["n"], get_accuracy(result)) == (6, approx(3 / 6))
    assert result["metrics"]["unparsed,flexible"] == approx(1 / 6)
    assert sum("1 of 6" in text for text in result["table"]["footnotes"].values()) == 1


def test_each_split_has_its_own_score(tsv, tmp_path):
    run(tsv, output_path=tmp_path / "run")
    board = tellback.table(tmp_path / "run")
    values = [cell["value"] for cell in board["rows"][0]["cells"]]
    assert [column["name"] for column in board["columns"]] == ["acc", "words", "dev", "val"]
    assert values == approx([4 / 6, 1, 1 / 2, 3 / 4])
    assert "pools the splits dev (2 questions) and val" in " ".join(board["footnotes"].values())
    result = run(tsv, split="val")  # its first question refers to an image of the other split
    assert (result["n"], get_accuracy(result)) == (4, 3 / 4)
    with pytest.raises(InputError, match=r"'test'.*dev, val"):
        run(tsv, split="test")


def test_an_average_does_not_count_a_split_again(tsv, tmp_path):
    run(tsv, output_path=tmp_path / "run")
    run(tsv, output_path=tmp_path / "run", split="val")
    board = tellback.table(tmp_path / "run", columns="acc,average")
    assert [cell["value"] for cell in board["rows"][0]["cells"]] == approx([4 / 6, 3 / 4, 4 / 6])


def test_a_split_without_answers_is_left_out(tsv):
    tsv.write_text(tsv.read_text() + "7\t1\tWhich?\t\tx\ty\t\t\tcolour\ttest\n")
    result = run(tsv)
    assert result["n"] == 6
    assert any("test has no answers" in note for note in result["notes"])
    with pytest.raises(InputError, match=r"test has no answers.*dev, val"):
        run(tsv, split="test")


def test_a_split_of_a_file_without_splits_is_refused(tsv):
    tsv.write_text(tsv.read_text().replace("\tsplit\n", "\tpart\n"))
    with pytest.raises(InputError, match="split_column"):
        run(tsv, split="val")
    assert run(tsv, split="val", options={"split_column": "part"})["n"] == 4


def test_the_controls_ask_both_kinds(tsv, tmp_path):
    model = ScriptedLM(caption_or_read)
    run(tsv, model=model, options={"blind": True, "direct": True}, output_path=tmp_path / "run")
    board = tellback.table(tmp_path / "run", columns="headline")
    # Blind, this reader picks A, and its only right answer is "red".
    assert get_values(board, "prism_graded blind") == {"captioner": approx(1 / 6)}
    assert get_values(board, "prism_graded direct") == {"captioner": approx(4 / 6)}
    assert sum("Question: " in seen.text and bool(seen.colors) for seen in model.seen) == 6


def test_several_sets_load_each_model_once_and_average(tsv, tmp_path, cli, monkeypatch, caplog):
    lines = tsv.read_text().splitlines(keepends=True)
    (choices := tmp_path / "Choices.tsv").write_text("".join([lines[0], lines[1], lines[6]]))
    seen = replace_back_ends(monkeypatch, caption_or_read)
    done = cli(
        *("run", "prism", "--data", tsv, "--data", choices, "--output_path", tmp_path / "run"),
        *("--model", "vllm-vlm", "--model_args", f"pretrained={tmp_path}"),
        *("--reader", "vllm", "--reader_args", f"pretrained={tmp_path},seed=1"),
    )
    assert done.returncode == 0, done.stderr
    assert [bool(each.colors) for each in seen[:3]] == [True, True, False]
    assert not any(each.colors for each in seen[2:])
    board = tellback.table(tmp_path / "run", columns="prism.acc,average")
    assert [cell["value"] for cell in board["rows"][0]["cells"]] == approx([4 / 6, 1 / 2, 7 / 12])
    items = tellback.items(tmp_path / "run")
    assert [(row["target"], row["picked"]) for row in items[:2]] == [("red", "red"), ("red", "red")]


def test_saved_answers_are_scored_by_the_rule(tsv, tmp_path):
    replies = {
        "1/0": "B",
        "1/1": "Red.",
        "3/0": "blue",
        "3/1": "deep blue",
        "3/2": "21",
        "1/2": "A",
    }
    result = tellback.score("prism", write_json(tmp_path / "r.json", replies), data=tsv)
    assert get_accuracy(result) == approx(4 / 6)


def test_the_stock_harness_runs_it(tsv, tmp_path):
    captions = write_json(tmp_path / "captions.json", {"1": "red", "3": "blue"})
    results, _ = stock("prism", ScriptedLM(read), {"data": str(tsv), "captions": str(captions)})
    assert results["acc,flexible"] == approx(3 / 6)


def test_a_reader_can_be_audited_on_it(tsv, tmp_path):
    captions = write_json(tmp_path / "captions.json", {"1": "red", "3": "blue"})
    reader = {"reader": ScriptedLM(read), "reader_args": "model=reader"}
    audit = tellback.audit_reader("prism", data=tsv, captions=captions, **reader)
    assert audit["readers"][0]["accuracy"]["true"]["value"] == approx(4 / 6)
