"""The public sets, on made-up files of their layouts and a hub on loopback."""

import io
import json
import os
import random
import re
import shutil
import zipfile
from collections import namedtuple
from pathlib import Path

import pandas as pd
import pytest

import tellback
from support import read_lines, write_json
from support.clips import write_clip
from support.data import BLUE, GREEN, RED, name_frames, read_frames, write_video
from support.hub import Hub
from support.models import ScriptedLM, stock
from tellback import InputError, RunError

CLIPS = {"7": (RED, BLUE), "7_reverse": (BLUE, RED), "8": (GREEN, RED), "9_8_0": (RED, GREEN)}
NAMES = {RED: "red", GREEN: "green", BLUE: "blue"}
OPTIONS = ["red", "green", "blue"]
ASKED = [
    (clip, when, OPTIONS.index(NAMES[color]))
    for clip, colors in CLIPS.items()
    for when, color in zip(("first", "last"), colors, strict=True)
]
ROWS = {
    "tempcompass": [
        {"video_id": clip, "question": f"Which is {when}?\nA. red\n B. green\nC.blue"}
        | {
            "answer": f"{'ABC'[right]}. {OPTIONS[right]}",
            "dim": "order" if "7" in clip else "speed",
        }
        for clip, when, right in ASKED
    ],
    "nextqa": [
        {"video": int(clip), "question": f"Which is {when}?", "answer": right, "qid": 1}
        | {"type": "CW" if when == "first" else "TN"}
        | {f"a{place}": own for place, own in enumerate([*OPTIONS, "gray", "pink"])}
        for clip, when, right in ASKED
        if clip.isdigit()
    ],
    "videomme": [
        {"video_id": "001", "videoID": clip, "question_id": "001-1", "answer": "ABC"[right]}
        | {"question": f"Which is {when}?", "options": ["A. red", "B. green", "C. blue", "D. gray"]}
        | {"duration": "short" if "7" in clip else "long", "domain": "Film", "task_type": when}
        for clip, when, right in ASKED
    ],
}
ON_THE_HUB = {
    "tempcompass": ("TempCompass", "multi-choice", "videos"),
    "nextqa": ("NExTQA", "MC", "NExTVideo"),
    "videomme": ("Video-MME", "videomme", "data"),
}


def zipped(files):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for name, own in files.items():
            archive.writestr(name, own)
    return content.getvalue()


@pytest.fixture
def videos(tmp_path):
    (folder := tmp_path / "own clips").mkdir()
    for name, colors in CLIPS.items():
        write_clip(folder / f"{name}.mp4", [(color, 500) for color in colors])
    return folder


@pytest.fixture
def hub(videos, monkeypatch, tmp_path):
    hub = Hub()
    for name, (repository, config, inside) in ON_THE_HUB.items():
        first, *others = ({f"{inside}/{c}.mp4": (videos / f"{c}.mp4").read_bytes()} for c in CLIPS)
        padding = {"notes.bin": random.Random(0).randbytes(1 << 20)}
        hub.sets[f"lmms-eval/{repository}"] = {
            f"{config}/test-00000-of-00001.parquet": pd.DataFrame(ROWS[name]).to_parquet(),
            "other/test-00000-of-00001.parquet": b"not wanted",
            "subtitle.zip": b"not wanted",
            "videos_01.zip": zipped(first | padding),
            "videos_02.zip": zipped({k: v for own in others for k, v in own.items()}),
        }
    monkeypatch.chdir(tmp_path)
    with hub.in_place(monkeypatch):
        yield hub


def run(data, name="one", reader=read_frames, **settings):
    models = {"model": ScriptedLM(name_frames), "model_args": f"model={name}"}
    models |= {"reader": ScriptedLM(reader), "reader_args": "model=reader"}
    return tellback.run("video", data=data, **models, **settings)


@pytest.mark.parametrize(
    ("name", "title", "count", "metric"),
    [
        ("tempcompass", "TempCompass", 8, "category_speed"),
        ("NExT-QA", "NExT-QA", 4, "aspect_causal"),
        ("videomme", "Video-MME", 8, "duration_long"),
    ],
)
def test_a_set_is_fetched_once_by_its_name(hub, caplog, name, title, count, metric):
    result = run(name, output_path=name)  # the run's folder must not be taken for the set
    assert (result["title"], result["n"]) == (f"{title} read through captions", count)
    assert result["metrics"]["fidelity,flexible"] == 1
    assert result["metrics"][f"fidelity_{metric},flexible"] == 1
    assert "so this is not its own score" in str(tellback.table(name)["footnotes"])
    assert f"Downloading 1.05MB of {title}'s clips" in caplog.text
    assert "Its licence: " in caplog.text
    assert len(hub.asked) == 3
    assert list(Path(os.environ["TELLBACK_CACHE"]).rglob("*.zip*")) == []
    hub.sets.clear()
    assert run(name, output_path=name)["metrics"] == result["metrics"]
    assert "are missing" not in tellback.report(name, output_path="page.html").read_text()


def read_or_guess(seen):
    return "A" if seen.text.startswith("Caption:\n\n") else read_frames(seen)


def test_related_clips_are_one_cluster_with_a_caption_each(hub):
    def wrong_about_the_source_7(seen):
        has_blue = "blue" in seen.text.split("Question:")[0]
        return seen.letter_of("green") if has_blue else read_frames(seen)

    result = run("tempcompass", reader=wrong_about_the_source_7, output_path="run")
    # The clusters' sums of deviations from 0.5 are -2, 1 and 1.
    assert result["metrics"]["fidelity_stderr,flexible"] == pytest.approx((3 / 2 * 6) ** 0.5 / 8)
    captions = json.loads(Path("run/captions.json").read_text())
    assert (captions["7"], captions["7_reverse"]) == ("red then blue", "blue then red")
    assert tellback.score("video", "run")["metrics"] == result["metrics"]
    metrics, samples = stock(
        "video_fidelity", ScriptedLM(read_frames), {"data": "tempcompass", "captions": "run"}
    )
    assert metrics["fidelity,flexible"] == 1
    assert samples[0]["doc"]["options"] == OPTIONS  # in the set's own order
    audit = tellback.audit_reader(
        data="tempcompass", captions="run", reader=ScriptedLM(read_or_guess)
    )
    assert audit["readers"][0]["accuracy"]["true"]["value"] == 1


def test_a_limit_takes_clips_of_every_aspect(hub):
    samples = read_lines(run("tempcompass", limit=2, output_path="run")["files"]["samples"])
    assert sorted(own["doc"]["category"] for own in samples) == ["order"] * 2 + ["speed"] * 2


def test_no_clip_is_fetched_for_given_captions_or_clips(hub, videos, tmp_path):
    captions = write_json(tmp_path / "c.json", dict.fromkeys(CLIPS, "red"))
    tellback.run("video", data="videomme", captions=captions, reader=ScriptedLM())
    assert run("videomme", options={"videos": videos})["metrics"]["fidelity,flexible"] == 1
    assert hub.asked == [("videomme/test-00000-of-00001.parquet", 0)]


@pytest.mark.parametrize("takes_ranges", [True, False])
def test_a_broken_download_goes_on_where_it_stopped(hub, takes_ranges):
    hub.most_bytes = 1 << 17
    with pytest.raises(RunError, match=r"videos_01\.zip"):
        run("tempcompass")
    hub.most_bytes, hub.takes_ranges = None, takes_ranges
    assert run("tempcompass")["metrics"]["fidelity,flexible"] == 1
    starts = [start >> 17 for name, start in hub.asked if name == "videos_01.zip"]
    assert starts == [0, 1, 2, 3, 4 * takes_ranges]


def test_a_damaged_download_is_not_kept(hub):
    hub.damages = True
    with pytest.raises(RunError, match="arrived damaged"):
        run("nextqa")
    hub.damages = False
    assert run("nextqa")["n"] == 4


def test_a_gated_set_is_listed_again_after_logging_in(hub):
    hub.is_gated = True
    with pytest.raises(RunError, match="401"):
        run("nextqa")
    hub.is_gated = False
    assert run("nextqa")["n"] == 4


def test_an_archive_writes_nothing_outside_its_folder(hub, videos, tmp_path):
    clip = (videos / "7.mp4").read_bytes()
    odd = ["../../up.mp4", f"{tmp_path}/whole.mp4", "..\\back.mp4", "__MACOSX/._7.mp4", "run.sh"]
    hub.sets["lmms-eval/NExTQA"]["more.zip"] = zipped(dict.fromkeys(odd, clip))
    run("nextqa")
    cache = Path(os.environ["TELLBACK_CACHE"])
    found = {path.relative_to(cache / "sets/nextqa/clips") for path in cache.rglob("*.mp4")}
    assert found == {Path(f"{name}.mp4") for name in [*CLIPS, "up", "whole", "back"]}
    assert not (tmp_path / "whole.mp4").exists()
    assert list(cache.rglob("*.sh")) == []


def test_a_full_disk_and_a_missing_set_are_named(hub, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(1000))
    with pytest.raises(RunError, match="TELLBACK_CACHE"):
        run("nextqa")
    assert len(hub.asked) == 1
    del hub.sets["lmms-eval/Video-MME"]
    with pytest.raises(RunError, match=r"list .*Video-MME yourself"):
        run("videomme")
    with pytest.raises(InputError, match="tempcompass, nextqa, videomme"):
        run("tempcompas")


def test_the_users_own_folder_goes_before_a_set_of_its_name(hub, tmp_path):
    write_video(tmp_path / "nextqa")
    assert (run("nextqa")["title"], hub.asked) == ("nextqa (video_fidelity)", [])


def in_the_repositorys_layout(rows):
    nested = {}
    for row in rows:
        asked = {"question": row["question"], "answer": row["answer"]}
        nested.setdefault(row["video_id"], {}).setdefault(row["dim"], []).append(asked)
    return nested


def test_a_sets_own_files_give_the_same_questions(hub, videos, tmp_path):
    expected = run("tempcompass")["provenance"]["questions"]
    own = write_json(tmp_path / "multi-choice.json", in_the_repositorys_layout(ROWS["tempcompass"]))
    pd.DataFrame(ROWS["tempcompass"]).to_csv(table := tmp_path / "rows.csv", index=False)
    for data in (own, table):
        assert run(data, options={"videos": videos})["provenance"]["questions"] == expected
    (copy := tmp_path / "copy/multi-choice").mkdir(parents=True)
    pd.DataFrame(ROWS["tempcompass"]).to_parquet(copy / "test-00000-of-00001.parquet")
    with pytest.raises(InputError, match=r"none.* 4 clips"):
        run(copy.parent)
    shutil.copytree(videos, copy.parent / "videos")
    assert run(copy.parent)["provenance"]["questions"] == expected


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"question": "Is it red?", "answer": "yes"}, "multi-choice.json"),
        ({"answer": "A. green"}, "clip 7.*question 1.*'A. green'"),
        ({"question": "Which?\nA. red\nC. blue"}, r"'B\.'"),
    ],
)
def test_a_faulty_row_is_named(videos, tmp_path, change, message):
    nested = in_the_repositorys_layout([ROWS["tempcompass"][0] | change])
    with pytest.raises(InputError, match=message):
        run(write_json(tmp_path / "q.json", nested), options={"videos": videos})


def test_each_set_has_its_own_columns(hub):
    for data in ("tempcompass", "videomme"):
        for model in ("one", "other"):
            run(data, model, output_path=f"{data}-{model}", report=False)
    folders = sorted(Path().glob("*-o*"))
    board = tellback.table(*folders, columns=["headline"])
    assert [column["title"].split()[0] for column in board["columns"] if column["is_headline"]] == [
        "TempCompass",
        "Video-MME",
    ]
    assert [row["run"] for row in board["rows"]] == ["one", "other"]
    assert len(tellback.compare(*folders)["pairs"]) == 2


def test_a_set_of_ones_own_is_not_taken_for_next_qa(videos):
    question = {"question": "Which is first?", "choices": [*OPTIONS, "gray", "pink"]}
    rows = [{"video": "7", "answer": "red", "category": "DC"} | question]
    result = run(rows, options={"videos": str(videos)})
    assert result["title"] == "rows (video_fidelity)"
    assert result["metrics"]["fidelity,flexible"] == 1
    assert "NExT" not in json.dumps(result)


def test_saved_replies_are_not_said_to_come_from_captions(tmp_path):
    data = write_json(tmp_path / "questions.json", ROWS["tempcompass"])
    ids = [f"{clip}/{number}" for clip in CLIPS for number in range(2)]
    replies = {name: "ABC"[right] for name, (_, _, right) in zip(ids, ASKED, strict=True)}
    result = tellback.score("video", write_json(tmp_path / "replies.json", replies), data=data)
    assert result["title"] == "TempCompass from saved replies"
    assert (result["metrics"]["fidelity,flexible"], "captions" in str(result["notes"])) == (
        1,
        False,
    )


@pytest.mark.parametrize("copy", ["first", "last"])
def test_either_copy_of_a_right_answer_is_right(tmp_path, copy):
    """Two of NExT-QA's test questions list their right answer twice."""
    write_clip(tmp_path / "1.mp4", [((255, 0, 0), 200)])
    (data := tmp_path / "test.csv").write_text(
        "video,question,answer,qid,type,a0,a1,a2,a3,a4\n"
        "1,how many dogs are there,0,1,DC,four,one,two,six,four\n"
        "1,how does the dog feel,4,2,TC,sad,angry,bored,calm,calm\n"
    )

    def pick(seen):
        letters = re.findall(r"^([A-E])\. (?:four|calm)$", seen.text, re.M) or ["A dog."]
        return letters[0 if copy == "first" else -1]

    used = {"model": ScriptedLM(pick), "reader": ScriptedLM(pick)}
    result = tellback.run("video", data=data, options={"blind": True, "direct": True}, **used)
    assert result["metrics"]["fidelity,flexible"] == 1
    assert [control["value"] for control in result["controls"].values()] == [1, 1]
