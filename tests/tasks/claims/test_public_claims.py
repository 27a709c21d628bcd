"""CAPEval and DREAM-1K, on made-up files of their layouts and a hub on loopback."""

import io
import zipfile

import pytest

import tellback
from support import write_lines
from support.claims import models, values
from support.clips import write_clip
from support.data import GREEN, RED, png
from support.hub import Hub
from tellback.captions import public_sets

IMAGES = {"SO001.jpg": png(RED), "TI001.png": png(GREEN)}


@pytest.fixture
def copy(tmp_path):
    def asked(text):
        return [{"Tags": "tag", "Question": f"Does the caption mention that {text}?"}]

    (folder := tmp_path / "copy/data").mkdir(parents=True)
    named = [{"id": name[:5], "img_path": name} for name in IMAGES]
    lists = {"instance_checklist": asked("shape is square"), "ui_checklist": []}
    lists["world_knowledge_checklist"] = asked("colour is red")
    write_lines(folder / "checklist.jsonl", [row | lists for row in named])
    write_lines(folder / "gt_caption.jsonl", [r | {"gt_caption": "size is small."} for r in named])
    turns = [
        {"role": "user", "content": [{"reference": None, "text": "Describe", "type": "text"}]},
        {"role": "assistant", "content": [{"reference": "colour is red.", "text": ""}]},
    ]
    clips = [
        {"messages": turns, "dataset": "DREAM/youtube", "idx": n, "extra_info": {"events": events}}
        for n, events in ((1, ["colour is red.", "light is even."]), (2, []))
    ]
    write_lines(folder / "DREAM-1k.jsonl", clips)
    return folder


@pytest.fixture
def hub(copy, monkeypatch):
    write_clip(copy / "clip.mp4", [(RED, 500)])
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for name in (1, 2):
            archive.write(copy / "clip.mp4", f"videos/{name}.mp4")
    hub = Hub()
    hub.sets["LiuzhipengUCAS/CAPEval"] = {f"image/{n}": image for n, image in IMAGES.items()}
    hub.sets["omni-research/DREAM-1K"] = {"video/video.zip": content.getvalue()}
    monkeypatch.setattr(public_sets, "download", lambda url, blob_id, name: copy / name)
    with hub.in_place(monkeypatch):
        yield hub


def check_capeval(data):
    used = models()
    given, made = tellback.run("claims", data=data, **used)
    assert given["title"] == "claims (on CAPEval's data)"
    assert "not CAPEval's own score" in " ".join(made["notes"])
    assert used["model"].seen[0].text.endswith("in a comprehensive and detailed manner.")
    names = ("coverage", "coverage_domain_text_interface", "factuality_category_world_knowledge")
    assert [values(given)[name] for name in names] == [0.75, 0.5, 0.5]
    assert values(made)["invented"] == 0.25


def test_a_copy_of_capeval_is_read_as_it_comes(copy):
    (copy / "image").mkdir()
    for name, content in IMAGES.items():
        (copy / "image" / name).write_bytes(content)
    check_capeval(copy.parent)
    check_capeval(copy / "checklist.jsonl")


def test_capevals_images_are_downloaded_once_and_only_for_captioning(hub):
    captions = dict.fromkeys(("SO001", "TI001"), "shape is square.")
    tellback.run("claims", data="CAPEval", captions=captions, reader=models()["reader"])
    assert hub.asked == []
    check_capeval("capeval")
    check_capeval("capeval")
    assert [name for name, _ in hub.asked] == ["image/SO001.jpg", "image/TI001.png"]


def test_dream_is_found_by_its_name(hub):
    given, made = tellback.run("claims", data="DREAM-1K", options={"frames": 2}, **models())
    assert (given["title"], given["n"], made["n"]) == ("claims (on DREAM-1K's data)", 2, 8)
    assert values(given)["coverage_category_youtube"] == 0.5
    assert "no claim for 1 of its 2 items: 2" in " ".join(given["notes"])
