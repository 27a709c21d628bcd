"""Tiny sets whose images are single colours, so that a scripted model can tell them apart."""

import io

import pyarrow as pa
from PIL import Image, PngImagePlugin
from pyarrow import parquet

from support import write_json, write_lines
from support.clips import nearest_primary, write_clip

RED, GREEN, BLUE = (255, 0, 0), (0, 255, 0), (0, 0, 255)
COLOR_NAMES = {RED: "red", GREEN: "green", BLUE: "blue"}
CRAI_HEADER = "id\tCRAI_CEA\tCRAI_CC\tCRAI_CS\tCRAI_CI\tCRAI_HP\tCRAI_composite"


def png(color, comment=None):
    """Files with different comments count as different images."""
    content, info = io.BytesIO(), PngImagePlugin.PngInfo()
    if comment:
        info.add_text("Comment", comment)
    Image.new("RGB", (16, 16), color).save(content, "PNG", pnginfo=info)
    return content.getvalue()


def captionqa_rows():
    def row(name, colors):
        first = colors[0]
        return {
            "id": name,
            "images": [f"{color}.png" for color in colors],
            "questions": [
                {
                    "question": "What color comes first?",
                    "choices": ["red", "green", "blue", "gray"],
                    "answer": first,
                    "category": ["Attribute - Color"],
                },
                {
                    "question": "Is it red?",
                    "choices": ["Yes", "No"],
                    "answer": "Yes" if first == "red" else "No",
                    "category": ["Hallucination - Absent"],
                },
            ],
        }

    return [row("nat_1", ["red"]), row("nat_2", ["green"]), row("emb_1", ["blue", "red"])]


def one_question():
    """The keywords of a run that sends its reader a single request."""
    row = captionqa_rows()[0]
    return {"data": [row | {"questions": row["questions"][:1]}], "captions": {"nat_1": "red"}}


def write_captionqa(folder):
    folder.mkdir(parents=True)
    for color, name in COLOR_NAMES.items():
        (folder / f"{name}.png").write_bytes(png(color))
    write_lines(folder / "questions.jsonl", captionqa_rows())
    write_json(folder / "captions.json", {"nat_1": "red", "nat_2": "green", "emb_1": "blue red"})
    return folder


def name_colors(seen):
    """A captioner that is always right."""
    return " ".join(COLOR_NAMES[color] for color in seen.colors)


def is_probe(seen):
    return "Caption:\nA photograph.\n" in seen.text


def read_colors(seen):
    """A reader that is always right about `name_colors`' captions."""
    if "Caption:\n" not in seen.text or is_probe(seen):
        return "OK"
    color = seen.text.split("Caption:\n")[1].split()[0]
    if "Is it red?" in seen.text:
        return seen.letter_of("Yes" if color == "red" else "No")
    return seen.letter_of(color)


def encqa_rows():
    rows = [
        ("find_extrema", "length", "multiple_choice", "Which is longest?", "B", list("ABC")),
        ("find_extrema", "length", "multiple_choice", "Which is shortest?", "C", list("ABC")),
        ("find_extrema", "area", "multiple_choice", "Which is largest?", "A", list("ABC")),
        ("retrieve_value", "length", "numeric", "How long is A?", "100", None),
        ("retrieve_value", "length", "numeric", "How long is B?", "40.0", None),
        ("filter_values", "shape", "set", "Which?", "['star', 'cross']", ["star", "cross", "dot"]),
    ]
    names = ["task", "encoding", "answer_type", "question", "true_label", "options"]
    return [
        dict(zip(names, row, strict=True))
        | {"image_path": f"synthetic_data/images/{index // 2}.png", "task_details": "{}"}
        | {"image": {"bytes": png([RED, GREEN, BLUE][index // 2]), "path": None}}
        for index, row in enumerate(rows)
    ]


ENCQA_REPLIES = {
    "Which is longest?": "b.",
    "Which is shortest?": "A",
    "Which is largest?": "**A**",
    "How long is A?": "96",
    "How long is B?": "no idea",
    "Which?": "star, dot",
}


def answer_charts(seen):
    return ENCQA_REPLIES[seen.text.split("\n")[1]]


def write_encqa(path, rows=None):
    parquet.write_table(pa.Table.from_pylist(rows or encqa_rows()), path)
    return path


def write_crai(root, split="dev", photos=(1, 2, 3), gold=True):
    """A generated image's green level is 20 times its quality q; gold is q / 10 but for HP."""
    folder = root / split
    for kind in ("ref", "generated"):
        (folder / "imgs" / kind).mkdir(parents=True)
    captions, golds = ["id\timage_id\tversion\tcaption"], [f"{CRAI_HEADER}\tcategory"]
    for photo in photos:
        image_id = f"img_{photo:03}"
        (folder / "imgs" / "ref" / f"{image_id}.png").write_bytes(png((photo, 0, 0)))
        for version in (1, 2):
            name, quality = f"{image_id}_v{version}", (2 * photo + version) % 11
            (folder / "imgs/generated" / f"{name}.png").write_bytes(png((0, 20 * quality, 0)))
            captions.append(f"{name}\t{image_id}\tv{version}\tA dhow at {{dusk}}")
            scores = [quality / 10] * 4 + [0, round(0.09 * quality, 4)]
            golds.append("\t".join(map(str, [name, *scores, "boats"])))
    (folder / "captions.tsv").write_text("\n".join(captions))
    if gold:
        (folder / "gold_human.tsv").write_text("\n".join(golds))
    return root


def judge(seen):
    """Overrates each of the first four dimensions by 0.1, up to 1."""
    score = min(1, seen.colors[1][1] / 200 + 0.1)
    return f'{{"CEA": {score}, "CC": {score}, "CS": {score}, "CI": {score}, "HP": 0}}'


def write_video(folder):
    """Two clips that each show one colour and then another."""
    folder.mkdir(parents=True, exist_ok=True)
    rows = []
    for name, colors in {"a": (RED, BLUE), "b": (GREEN, RED)}.items():
        write_clip(folder / f"{name}.mp4", [(color, 500) for color in colors])
        first, last = map(nearest_primary, colors)
        questions = [
            {"question": f"Which is {when}?", "choices": ["red", "green", "blue", "gray"]}
            | {"answer": answer, "category": when}
            for when, answer in (("first", first), ("last", last))
        ]
        reference = f"It is {first} and then it is {last}"
        rows.append(
            {"id": name, "video": f"{name}.mp4", "reference": reference, "questions": questions}
        )
    return write_lines(folder / "questions.jsonl", rows)


def name_frames(seen):
    return " then ".join(map(nearest_primary, seen.colors))


def read_frames(seen):
    if is_probe(seen):
        return "OK"
    words = seen.text.split("\n")[1].split()
    return seen.letter_of(words[0] if "first?" in seen.text else words[-1])


def write_suite(folder):
    """A set for each benchmark, by its name."""
    write_crai(folder / "crai", "train", photos=[7, 8, 9])
    return {
        "captionqa": write_captionqa(folder / "captionqa"),
        "encqa": write_encqa(folder / "encqa.parquet"),
        "crai": write_crai(folder / "crai"),
        "video": write_video(folder / "video").parent,
    }


def answer_anything(seen):
    """The model and the reader of every benchmark in one."""
    if "Caption:\n" in seen.text:
        return (read_frames if "a video" in seen.system + seen.text else read_colors)(seen)
    if "frames of one video" in seen.text:
        return name_frames(seen)
    if "dhow" in seen.text:
        return judge(seen) if "JSON" in seen.text else str(seen.colors[1][1] // 50)
    if seen.text.partition("\n")[2].partition("\n")[0] in ENCQA_REPLIES:
        return answer_charts(seen)
    return name_colors(seen) or "OK"
