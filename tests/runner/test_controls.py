"""The blind and the direct score."""

import json

import pytest

import tellback
from support import REPOSITORY, read_lines, release, write_json
from support.clips import nearest_primary
from support.data import name_frames, read_frames
from support.models import ScriptedLM, stock
from support.server import Raw, completion
from tellback import InputError

BOTH = {"blind": True, "direct": True}


def letter_for(seen, option):
    return next(line[0] for line in seen.text.split("\n") if line[1:] == f". {option}")


def looker(seen):
    """Its captions name only the first colour, though it can tell both when asked."""
    if "Describe" in seen.text:
        return nearest_primary(seen.colors[0])
    return letter_for(seen, nearest_primary(seen.colors[0 if "first?" in seen.text else -1]))


def guesser(seen):
    """Without a caption it says blue, which is right for one question in four."""
    return seen.letter_of("blue") if seen.text.startswith("Caption:\n\n") else read_frames(seen)


def run(data, folder, name="one", script=looker, **settings):
    model, reader = ScriptedLM(script), ScriptedLM(guesser)
    named = {"model_args": f"model={name}", "reader_args": "model=reader", "options": BOTH}
    result = tellback.run(
        "video", data=data, output_path=folder, model=model, reader=reader, **named | settings
    )
    return result, model.seen, reader.seen


def test_a_captions_score_stands_between_its_floor_and_its_ceiling(clips, tmp_path):
    result, looked, read = run(clips, folder := tmp_path / "run")
    assert result["controls"] == {
        "blind": {"value": 0.25, "stderr": 0.25},
        "direct": {"value": 1, "stderr": pytest.approx((1 - 0.025**0.5) / 1.96)},  # two clips
    }
    assert [row[1] for row in result["tables"][1]["rows"]] == [0.25, 0.5, 1]
    assert [row[3] for row in result["tables"][1]["rows"]] == [-0.25, "", 0.5]
    assert (len(looked), len(read)) == (2 + 4, 4 + 3 * 4)
    assert "Frame at 0.50 seconds:<image>" in looked[-1].text
    board = tellback.table(folder, columns=["headline"])
    cells = zip(board["columns"], board["rows"][0]["cells"], strict=True)
    assert {c["name"]: cell["value"] for c, cell in cells} == {
        "words": 1,
        "blind": 0.25,
        "fidelity": 0.5,
        "direct": 1,
    }
    assert "between its floor and its ceiling" in (folder / "report.html").read_text()
    again, looked, read = run(clips, folder)
    assert (again["controls"], looked, read) == (result["controls"], [], [])


def test_they_are_the_figures_of_the_audit(captionqa, tmp_path):
    def by_its_text(seen):
        return "AB"[len(seen.text) % 2]

    settings = {
        "data": captionqa,
        "model": ScriptedLM(by_its_text),
        "reader": ScriptedLM(by_its_text),
    }
    controls = tellback.run("captionqa", options=BOTH, **settings)["controls"]
    audited = tellback.audit_questions(**settings)["scores"]
    assert controls == {
        "blind": pytest.approx(audited["blind"]),
        "direct": pytest.approx(audited["media"]),
    }
    assert not any("Cannot" in seen.text for seen in settings["model"].seen)


def test_adding_them_to_a_finished_run_asks_only_for_them(clips, tmp_path):
    assert "controls" not in run(clips, tmp_path / "run", options={})[0]
    result, looked, read = run(clips, tmp_path / "run", options={"direct": True})
    assert (list(result["controls"]), len(looked), read) == (["direct"], 4, [])
    run(clips, tmp_path / "run", options={})
    assert list(json.loads((tmp_path / "run/run.json").read_text())["tasks"]) == [
        "video_caption",
        "video_fidelity",
    ]
    assert not list((tmp_path / "run").glob("*direct*"))


def test_a_sweep_asks_the_reader_blind_once_and_ranks_the_direct_scores(clips, serve, tmp_path):
    servers = [
        serve(looker),
        serve(lambda s: looker(s) if "Describe" in s.text else letter_for(s, "red")),
    ]
    swept = tellback.run(
        "video",
        **{"model": "local-chat-completions", "reader": (reader := ScriptedLM(guesser))},
        model_args=[f"{server.args}{number}" for number, server in enumerate(servers)],
        **{"data": clips, "options": BOTH, "output_path": tmp_path / "sweep"},
    )
    assert [own["controls"]["direct"]["value"] for own in swept["runs"]] == [1, 0.5]
    assert len(reader.seen) == 4 + 3 * 4  # the two write the same captions
    place = [column["name"] for column in swept["table"]["columns"]].index("direct")
    assert [row["cells"][place]["best"] for row in swept["table"]["rows"]] == [True, False]


def test_a_reply_without_an_option_is_counted_by_name(clips, tmp_path):
    result = run(clips, tmp_path / "run", script=name_frames_or_shrug)[0]
    warning = "WARNING: 4 of 4 replies for the direct score are unfinished, refused or name no"
    assert any(note.startswith(warning) for note in result["notes"])
    assert any(note.startswith(warning) for note in tellback.table(tmp_path / "run")["notes"])


def name_frames_or_shrug(seen):
    return name_frames(seen) if "Describe" in seen.text else "Who knows?"


def test_a_model_that_opens_with_a_sentence_gets_room_to_finish_it(clips, serve):
    def wordy(seen):
        if "Describe" in seen.text:
            return looker(seen)
        if seen.settings["max_tokens"] == 8:
            return Raw(body=completion("Judging by what the video shows, the", "length"))
        return f"Judging by what the video shows, the answer is {looker(seen)}."

    model = {"model": "local-chat-completions", "model_args": serve(wordy).args}
    result = tellback.run("video", data=clips, reader=ScriptedLM(guesser), options=BOTH, **model)
    assert result["controls"]["direct"]["value"] == 1


def test_an_edited_file_of_controls_is_not_shown(clips, tmp_path):
    run(clips, folder := tmp_path / "run")
    (samples,) = folder.glob("samples_*_direct_*")
    samples.write_text(samples.read_text().replace('"resps":[["', '"resps":[["Z'))
    board = tellback.table(folder, columns=["headline"])
    assert [column["name"] for column in board["columns"]] == ["fidelity", "blind", "words"]
    assert any("missing or was edited" in note for note in board["notes"])
    assert run(clips, folder)[0]["controls"]["direct"]["value"] == 1


def test_a_control_that_cannot_be_had_is_refused_by_name(clips, tmp_path):
    captions = str(write_json(tmp_path / "c.json", {"a": "red", "b": "green"}))
    given = {"data": clips, "captions": captions, "reader": ScriptedLM(guesser)}
    assert (
        tellback.run("video", options={"blind": True}, **given)["controls"]["blind"]["value"]
        == 0.25
    )
    with pytest.raises(InputError, match="--captions"):
        tellback.run("video", options=BOTH, **given)
    with pytest.raises(InputError, match="only captions"):
        run(clips, None, task="video_caption")
    with pytest.raises(InputError, match=r"blind .*`tellback run`"):
        stock("video_fidelity", ScriptedLM(), {"data": str(clips), "captions": captions, **BOTH})
    replies = write_json(tmp_path / "r.json", dict.fromkeys(["a/0", "a/1", "b/0", "b/1"], "A"))
    with pytest.raises(InputError, match=r"blind .*`tellback run`"):
        tellback.score("video", replies, data=clips, options=BOTH)


def blind_only(seen):
    return guesser(seen) if seen.text.startswith("Caption:\n\n") else "A"


def blind_in(folder):
    board = tellback.table(folder, columns=["headline"])
    cells = zip(board["columns"], board["rows"][0]["cells"], strict=True)
    return {column["name"]: cell["value"] for column, cell in cells}.get("blind")


def test_an_audits_blind_score_stands_only_beside_its_own_reader_and_questions(clips, tmp_path):
    def audit(reader="model=reader", **settings):
        given = {"data": clips, "reader": ScriptedLM(blind_only), "output_path": tmp_path / "run"}
        tellback.audit_questions(reader_args=reader, **given, **settings)
        return blind_in(tmp_path / "run")

    run(clips, tmp_path / "run", options={})
    assert [audit("model=reader,revision=old"), audit(limit=1), audit()] == [None, None, 0.25]


def test_an_audit_does_not_turn_a_sweeps_folder_into_a_run(clips, tmp_path):
    tellback.audit_questions(data=clips, reader=ScriptedLM(), output_path=tmp_path / "all")
    given = {"data": clips, "reader": ScriptedLM(guesser), "reader_args": "model=reader"}
    for names in (["a", "b"], ["c"]):
        models = {"model": ScriptedLM(looker), "model_args": [f"model={name}" for name in names]}
        swept = tellback.run("video", output_path=tmp_path / "all", **models, **given)
    assert [row["run"] for row in swept["table"]["rows"]] == ["a", "b", "c"]


def test_a_result_whose_control_failed_is_saved_once_it_is_whole(clips, tmp_path):
    def fails_blind(seen):
        return 1 / 0 if seen.text.startswith("Caption:\n\n") else guesser(seen)

    given = {"model": ScriptedLM(looker), "reader": ScriptedLM(fails_blind), "options": BOTH}
    given |= {"model_args": "model=m", "reader_args": "model=r"}
    with pytest.raises(tellback.RunError):
        tellback.run("video", data=clips, output_path=tmp_path / "run", **given)
    with pytest.raises(InputError, match="blind"):
        tellback.table(tmp_path / "run")
    given["reader"].script, given["model"].script = guesser, None
    result = tellback.run("video", data=clips, output_path=tmp_path / "run", **given)
    assert result["controls"]["blind"]["value"] == 0.25


def test_controls_are_not_missed_or_taken_for_captions_by_other_commands(clips, tmp_path):
    result = run(clips, folder := tmp_path / "run")[0]
    assert blind_in(result["files"]["samples"]) == 0.25
    assert "control_lost" not in str(tellback.score("video", folder, output_path=tmp_path / "s"))
    assert "control_lost" not in str(tellback.table(tmp_path / "s"))
    assert tellback.questions(clips.parent, references=folder, dry_run=True)["notes"] == []


def test_a_finished_run_stands_although_its_controls_share_a_file(suite, tmp_path):
    def files():
        data = {name: suite[name] for name in ("captionqa", "video")}
        given = {"data": data, "options": BOTH, "output_path": tmp_path / "run"}
        tellback.run(list(data), **given, **release.scripted())
        return {path: path.stat().st_mtime_ns for path in (tmp_path / "run").glob("*_*")}

    assert files() == files()


def variant(folder, keys):
    (folder / "mine").mkdir(parents=True)
    text = f"include: {REPOSITORY}/tasks/video/video_fidelity.yaml\ntask: mine\n{keys}\n"
    (folder / "mine/mine.yaml").write_text(text)
    return folder


def test_the_blind_score_needs_no_generation_settings(clips, tmp_path):
    result = tellback.run(
        "mine",
        include_path=variant(tmp_path / "tasks", "generation_kwargs: null"),
        **{"model": ScriptedLM(looker), "reader": ScriptedLM(guesser)},
        **{"data": clips, "options": {"blind": True}},
    )
    assert 0 <= result["controls"]["blind"]["value"] < result["metrics"]["fidelity,flexible"]


@pytest.mark.parametrize(
    ("name", "given", "said"),
    [
        ("mine", {"options": {"blind": True}}, "control blind"),
        ("video", {"options": {"prompt_text": "Hi."}, "captions": True}, "written already"),
        ("video_caption", {"captions": True}, "stages"),
    ],
)
def test_an_option_that_would_be_ignored_is_refused(clips, tmp_path, name, given, said):
    ids = [row["id"] for row in read_lines(clips)]
    captions = {"captions": dict.fromkeys(ids, "red")} if "captions" in given else {}
    models = {"model": (model := ScriptedLM()), "reader": model, "data": clips}
    include = variant(tmp_path / "tasks", "controls: []")
    with pytest.raises(InputError, match=said):
        tellback.run(name, include_path=include, **models, **given | captions)
    assert not model.seen
