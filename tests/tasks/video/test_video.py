import pytest
import sacrebleu

import tellback
from support import FLAN, read_lines, write_json
from support.data import name_frames, read_frames
from support.models import ScriptedLM, stock
from tellback import InputError

CANNOT = "Cannot answer from the caption"


def test_a_paraphrase_has_high_fidelity_and_low_bleu(clips):
    captioner, reader = ScriptedLM(name_frames), ScriptedLM(read_frames)
    result = tellback.run("video", model=captioner, reader=reader, data=clips)
    references = [row["reference"] for row in read_lines(clips)]
    chrf = sacrebleu.corpus_chrf(["red then blue", "green then red"], [references]).score
    metrics = result["metrics"]
    assert (metrics["fidelity,flexible"], metrics["chrf,flexible"]) == (1, pytest.approx(chrf))
    assert metrics["bleu,flexible"] < 10
    assert "factuality,flexible" not in metrics
    assert CANNOT not in reader.seen[0].text
    listed = result["tables"][-1]["rows"]
    assert {row[4] for row in listed} == {"red then blue", "green then red"}
    assert listed[0][3] < listed[1][3]  # at equal fidelity, the least overlap disagrees most


def test_abstention_separates_factuality_from_coverage(clips, tmp_path):
    captions = write_json(tmp_path / "c.json", {"a": "red blue", "b": "gray"})
    lm = ScriptedLM(
        lambda s: (
            s.letter_of(CANNOT) if "gray\n\nQuestion:\nWhich is last" in s.text else read_frames(s)
        )
    )
    metrics, _ = stock(
        "video_fidelity", lm, {"data": str(clips), "captions": str(captions), "abstention": True}
    )
    expected = {
        "factuality": 2 / 3,
        "coverage": 0.5,
        "f1": 4 / 7,
        "fidelity_stderr": 0.5,
        "fidelity_category_last": 0.5,
    }
    assert {key: metrics[f"{key},flexible"] for key in expected} == pytest.approx(expected)


def test_next_qa_with_a_folder_of_clips(clips, tmp_path):
    (tmp_path / "clips/0001").mkdir(parents=True)
    (tmp_path / "a.mp4").rename(tmp_path / "clips/0001/401.mp4")
    table = tmp_path / "val.csv"
    table.write_text(
        "video,question,answer,type,a0,a1,a2,a3,a4\n"
        "401,which is first?,1,TP,tan,red,blue,pink,gray\n"
        "401,which is last?,2,TN,tan,red,blue,pink,gray\n"
    )
    settings = {"model": ScriptedLM(name_frames), "reader": ScriptedLM(read_frames), "data": table}
    result = tellback.run("video", options={"videos": tmp_path / "clips"}, **settings)
    assert (result["n"], result["metrics"]["fidelity_category_tn,flexible"]) == (2, 1)
    table.write_text(table.read_text().replace(",2,TN", ",5,TN"))
    with pytest.raises(InputError, match=r"line 3.*answer.*\b5\b"):
        tellback.run("video", **settings)


def test_too_many_frames_are_refused(clips):
    with pytest.raises(InputError, match=r"frames.*\b512\b"):
        stock("video_caption", ScriptedLM(), {"data": str(clips), "frames": 100_000})


def test_the_real_next_qa_table_is_read(reference_data, tmp_path):
    table = reference_data / "video/nextqa_val_head.csv"
    names = {line.split(",")[0] for line in table.read_text().splitlines()[1:]}
    captions = write_json(tmp_path / "c.json", dict.fromkeys(names, "Something happens."))
    assert tellback.run("video", reader=ScriptedLM(), data=table, captions=captions)["n"] == 200


@pytest.mark.real_model
def test_real_references_score_far_above_swapped_ones(reference_data):
    result = tellback.audit_reader(
        data=reference_data / "video", reader_args=f"pretrained={FLAN}", batch_size=12
    )
    accuracy = result["readers"][0]["accuracy"]
    assert accuracy["true"]["value"] >= accuracy["swapped"]["value"] + 0.4
