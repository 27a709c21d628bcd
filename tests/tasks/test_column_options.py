"""Other tools' files of questions and of captions run as they are."""

import openpyxl
import pytest

import tellback
from support import write_json, write_lines
from support.claims import field
from support.mixed import read, write_tsv
from support.models import ScriptedLM
from tellback import InputError

NAMES = {"cat": "val/cat.jpg", "dog": "val/dog.png"}


def list_captions(tmp_path, captions, images=None, **options):
    """Runs a question about each image, and returns the caption that each question was given."""
    images = images or NAMES
    rows = [{"image": path, "question": name, "answer": "x"} for name, path in images.items()]
    data, reader = write_lines(tmp_path / "set.jsonl", rows), ScriptedLM(lambda _: "x")
    tellback.run("prism", data=data, captions=captions, reader=reader, options=options)
    return {s.text.split("Question: ")[1].split("\n")[0]: field(s, "Caption") for s in reader.seen}


@pytest.mark.parametrize(
    ("benchmark", "row", "options"),
    [
        ("captionqa", "file text opts gold kind", "image question choices answer category"),
        ("video", "file text opts gold kind", "video question choices answer category"),
        ("answers", "file text gold kind", "image question answer category"),
        ("prism", "file text opts gold kind", "image question choices answer category"),
        ("claims", "file text kind", "image claim category"),
    ],
)
def test_options_name_the_columns_of_the_data(tmp_path, benchmark, row, options):
    cells = {"file": "a.png", "text": "It is red", "opts": "red|blue", "gold": "red", "kind": "Hue"}
    # The columns with the usual names hold something else.
    header, line = [*row.split(), "question", "claim"], [*map(cells.get, row.split()), "?", "?"]
    (data := tmp_path / "set.csv").write_text(f"{','.join(header)}\n{','.join(line)}\n")
    named = {f"{name}_column": c for name, c in zip(options.split(), row.split(), strict=True)}
    reader = ScriptedLM(lambda seen: "supported" if "Claim: " in seen.text else "red")
    tellback.run(
        benchmark,
        data=data,
        captions=write_json(tmp_path / "c.json", {"a": "A red thing."}),
        reader=reader,
        options=named,
        output_path=tmp_path / "run",
    )
    (item,) = [row for row in tellback.items(tmp_path / "run") if row["category"] == "Hue"]
    assert (item["id"], item["question"], item["caption"]) == (
        "a.png/0",
        "It is red",
        "A red thing.",
    )


def test_options_reach_a_list_of_questions(tmp_path):
    rows = [{"key": "a", "questions": [{"text": "Is it?", "label": "yes"}]}]
    options = {"id_column": "key", "question_column": "text", "answer_column": "label"}
    data, replies = (
        write_lines(tmp_path / "q.jsonl", rows),
        write_json(tmp_path / "r", {"a/0": "Yes"}),
    )
    assert (
        tellback.score("answers", replies, data=data, options=options)["metrics"]["acc,flexible"]
        == 1
    )


def test_a_refusal_names_the_option_and_lists_the_columns(tmp_path, cli):
    rows = [
        {
            "question_id": 1,
            "image": "COCO_val2014_000000000042.jpg",
            "text": "Is it?",
            "label": "yes",
        }
    ]
    data = write_lines(tmp_path / "pope.json", rows)
    captions = write_lines(
        tmp_path / "c.json", [{"first": n, "second": 85 - n, "output": "It is."} for n in (42, 43)]
    )
    options = {}
    for option, column, listed in [
        ("question_column", "text", "question_id, image, text, label"),
        ("answer_column", "label", "question_id, image, text, label"),
        ("caption_column", "output", "first, second, output"),
    ]:
        with pytest.raises(InputError, match=rf"{listed}.*--option {option}=COLUMN"):
            tellback.run(
                "prism", data=data, captions=captions, reader=ScriptedLM(), options=options
            )
        options[option] = column
    with pytest.raises(InputError, match="--option caption_id_column=COLUMN"):
        tellback.run("prism", data=data, captions=captions, reader=ScriptedLM(), options=options)
    options["caption_id_column"] = "first"
    reader = ScriptedLM(lambda seen: "Yes" if "It is." in seen.text else "No")
    result = tellback.run("prism", data=data, captions=captions, reader=reader, options=options)
    assert result["metrics"]["acc,flexible"] == 1
    with pytest.raises(InputError, match="Did you mean 'text'"):
        tellback.run(
            "prism",
            data=data,
            captions=captions,
            reader=reader,
            options=options | {"question_column": "txt"},
        )


def talk(roles, keys, reply):
    return [
        dict(zip(keys, turn, strict=True)) for turn in zip(roles, ["<image>", reply], strict=True)
    ]


LAYOUTS = {
    "LLaVA": lambda n, name, text: {
        "question_id": name,
        "prompt": "Say.",
        "text": text,
        "answer_id": f"x{n}",
    },
    "LLaVA with counted ids": lambda n, name, text: {
        "question_id": n,
        "image_id": name,
        "prompt": "Say.",
        "text": text,
    },
    "ShareGPT": lambda n, name, text: {
        "id": n,
        "image": f"data/{NAMES[name]}",
        "conversations": talk(["human", "gpt"], ["from", "value"], text),
    },
    "messages": lambda n, name, text: {
        "images": [NAMES[name]],
        "messages": talk(["user", "assistant"], ["role", "content"], text),
    },
    "CAPEval": lambda n, name, text: {"image_id": NAMES[name][4:], "caption": text},
    "CAPEval's other key": lambda n, name, text: {"img_path": NAMES[name], "caption": text},
}
CAPTIONS = {"dog": "A dog.", "cat": "A cat."}


@pytest.mark.parametrize("write", [write_lines, write_json])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_other_tools_captions_reach_their_images(tmp_path, layout, write):
    rows = [LAYOUTS[layout](n, *pair) for n, pair in enumerate(CAPTIONS.items())]
    assert list_captions(tmp_path, write(tmp_path / "c.json", rows)) == CAPTIONS


@pytest.mark.parametrize(
    "content",
    [
        CAPTIONS,
        {"cat.jpg": "A cat.", "val/dog": "A dog.", "bird.png": "A bird."},
        {"val/cat.jpg": "A cat.", "C:\\data\\val\\dog.PNG": "A dog.", "cat": "Not the exact id."},
        {"captions": CAPTIONS, "model": "m"},
        {"captions": [{"image_id": name, "caption": text} for name, text in CAPTIONS.items()]},
        {name: {"caption": text, "tokens": 3} for name, text in CAPTIONS.items()},
    ],
)
def test_an_id_may_lack_or_add_folders_and_the_suffix(tmp_path, content):
    assert list_captions(tmp_path, write_json(tmp_path / "c.json", content)) == CAPTIONS


@pytest.mark.parametrize(
    ("images", "content", "message"),
    [
        ({"a": "x/1.png", "b": "y/1.png"}, {"1": "?"}, r"several files.*x/1.png, y/1.png"),
        ({"a": "1.png", "b": "1.jpg"}, {"1": "?"}, "several files"),
        ({"a": "1"}, {"1.png": "?", "1.jpg": "!"}, "both fit"),
        ({"a": "val/1.png"}, {"train/1.png": "?"}, "no caption for 1"),
        ({"a": "1.png"}, {"1.jpg": "?"}, "no caption for 1"),
        # A count of the rows is not COCO's number for an image.
        ({"a": "000000000001.jpg"}, [{"id": n, "caption": "?"} for n in range(3)], "no caption"),
        (
            NAMES,
            [{"image": path, "text": "Describe it."} for path in NAMES.values()],
            "caption_column",
        ),
        (NAMES, [{"id": "cat", "caption": "?", "prediction": "!"}], "both.*caption_column"),
        (NAMES, [{"id": "cat", "conversations": [{"from": "gpt", "value": "?"}] * 2}], "2 replies"),
        (
            NAMES,
            [
                {"id": "cat", "image": "val/dog.png", "caption": "?"},
                {"id": "dog", "image": "val/cat.jpg", "caption": "!"},
            ],
            "another item|both hold",
        ),
    ],
)
def test_a_doubtful_match_is_refused(tmp_path, images, content, message):
    with pytest.raises(InputError, match=message):
        list_captions(tmp_path, write_json(tmp_path / "c.json", content), images)


def test_ids_that_resemble_other_items_files_are_not_mixed_with_them(tmp_path):
    rows = [{"id": n, "image": f"{n + 1}.png", "question": "?", "answer": "x"} for n in range(2)]
    data = write_lines(tmp_path / "set.jsonl", rows)
    captions = write_json(tmp_path / "c.json", {"1": "The first.", "2": "The second."})
    with pytest.raises(InputError, match="no caption for 1 of 2"):
        tellback.run("prism", data=data, captions=captions, reader=ScriptedLM())


def test_a_questions_number_is_not_taken_for_an_images_name(tmp_path):
    images = {"first": "1.jpg", "second": "1.jpg", "third": "2.jpg"}
    rows = [
        {"question_id": number, "image": image, "question": name, "answer": image}
        for number, (name, image) in enumerate(images.items(), 1)
    ]
    data = write_lines(tmp_path / "pope.jsonl", rows)
    answers = [{"question_id": r["question_id"], "prompt": "?", "text": r["image"]} for r in rows]
    given = {"data": data, "captions": write_lines(tmp_path / "answers.jsonl", answers)}
    reader = ScriptedLM(lambda seen: field(seen, "Caption"))
    with pytest.raises(InputError, match="--option id_column=question_id"):
        tellback.run("prism", reader=reader, **given)
    options = {"id_column": "question_id", "grading": "rule"}
    result = tellback.run("prism", reader=reader, options=options, **given)
    assert result["metrics"]["acc,flexible"] == 1


def test_captions_of_other_images_do_not_match_by_their_questions_numbers(tmp_path):
    answers = [{"question_id": n, "image_id": 900 + n, "caption": "?"} for n in (1, 2)]
    captions = write_lines(tmp_path / "answers.jsonl", answers)
    with pytest.raises(InputError, match="no caption for 2 of 2"):
        list_captions(tmp_path, captions, {"a": "1.jpg", "b": "2.jpg"})


def test_a_vlmevalkit_workbook_joins_by_index(tmp_path):
    def save(predictions):
        workbook = openpyxl.Workbook()
        workbook.active.append(["index", "question", "answer", "prediction"])
        for index, text in enumerate(predictions, 1):
            workbook.active.append([index, "Describe this image.", "A", text])
        workbook.save(tmp_path / "Model_Mixed.xlsx")
        return tmp_path / "Model_Mixed.xlsx"

    data, captions = (
        write_tsv(tmp_path / "Mixed.tsv"),
        ["red", "red", "blue", "blue", "blue", "red"],
    )
    result = tellback.run("prism", data=data, captions=save(captions), reader=ScriptedLM(read))
    assert result["metrics"]["acc,flexible"] == pytest.approx(4 / 6)
    captions[2] = "Failed to obtain answer via API."
    with pytest.raises(InputError, match="no caption for 1 of 2"):
        tellback.run("prism", data=data, captions=save(captions), reader=ScriptedLM(read))


def test_one_file_of_captions_serves_several_sets_only_for_the_same_images(tmp_path):
    def run(first, second, captions):
        data = [
            write_lines(tmp_path / f"set{n}.jsonl", [{"image": i, "question": "?", "answer": "x"}])
            for n, i in enumerate([first, second])
        ]
        captions = write_json(tmp_path / "c.json", captions)
        return tellback.run("prism", data=data, captions=captions, reader=ScriptedLM(lambda _: "x"))

    assert len(run("a/1.png", "a/1.png", {"1": "One."})) == 2
    assert len(run("a/1.png", "b/1.png", {"a/1.png": "One.", "b/1.png": "Another."})) == 2
    with pytest.raises(InputError, match="would serve both"):
        run("a/1.png", "b/1.png", {"1": "One."})
