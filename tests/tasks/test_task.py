"""The contract with the stock harness, and the runs that a task refuses there."""

import json

import pytest
from lm_eval.api.model import CachingLM
from lm_eval.evaluator import evaluate
from lm_eval.models.openai_completions import LocalChatCompletion
from lm_eval.tasks import TaskManager
from lm_eval.utils import make_table

import tellback
from support import command, read_lines, write_json
from support.data import answer_charts, judge, name_colors, read_colors
from support.models import ScriptedLM, load_tasks, stock
from support.server import Raw
from tellback import InputError, RunError
from tellback.tasks.registry import Registry

TASKS = {
    "captionqa",
    "captionqa_caption",
    "crai",
    "crai_dimensions",
    "encqa",
    "encqa_cot",
    "encqa_blind",
    *("encqa_caption", "encqa_from_caption", "answers_caption", "answers", "answers_graded"),
    *("claims_caption", "claims", "claims_list", "claims_made", "claims_checked"),
    *("prism_caption", "prism", "prism_graded"),
    "ratings",
    "video_caption",
    "video_fidelity",
}


def served(server, **arguments):
    return LocalChatCompletion(base_url=f"{server.url}/v1/chat/completions", model="m", **arguments)


def test_the_exact_set_of_tasks_is_registered():
    manager = TaskManager(include_path=str(tellback.path()), include_defaults=False)
    assert set(manager.all_subtasks) == TASKS
    assert {task for benchmark in Registry().benchmarks for task in benchmark.all_tasks} == TASKS


def test_the_lm_eval_command_captions_then_reads(captionqa, serve, tmp_path):
    def lm_eval(task, script, options):
        done = command(
            *("--include_path", tellback.path(), "--tasks", task, "--apply_chat_template"),
            *("--model", "local-chat-completions", "--log_samples"),
            *("--model_args", serve(script).args + ",max_images=2"),
            *("--metadata", json.dumps({"tellback": {"data": str(captionqa)} | options})),
            *("--output_path", tmp_path / task),
            module="lm_eval",
        )
        assert done.returncode == 0, done.stderr
        return next((tmp_path / task).rglob("samples_*.jsonl"))

    captions = lm_eval("captionqa_caption", lambda s: f"<think>gray</think>{name_colors(s)}", {})
    samples = lm_eval("captionqa", read_colors, {"captions": str(captions)})
    logged = json.loads(next(samples.parent.glob("results_*.json")).read_text())
    assert logged["results"]["captionqa"]["score,official"] == 1
    assert len(read_lines(samples)) == 12
    rescored = tellback.score("captionqa", samples)["metrics"]
    assert rescored == {
        key: None if value == "N/A" else value
        for key, value in logged["results"]["captionqa"].items()
        if "," in key
    }


def test_undefined_values_print_and_stay_valid_json(crai):
    options = {"data": str(crai), "allow_unfinished": True}
    loaded = load_tasks(["crai"], {"tellback": options, "api_key": "sk-private"})
    results = evaluate(lm=ScriptedLM(), task_dict=loaded)
    assert "spearman_hp" in make_table(results)
    assert "sk-private" not in json.dumps(results, allow_nan=False, default=str)


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({"tellback": {"caption": "x"}}, "'caption'.*'captions'"),
        ({"tellback": {"yes_no": "maybe"}}, "'yes_no'.*'maybe'"),
        ({"data": "mine.jsonl"}, "key 'data'"),
        ({"telback": {}}, "key 'telback'"),
    ],
)
def test_wrong_options_are_refused(metadata, message):
    with pytest.raises(InputError, match=message):
        load_tasks(["captionqa"], metadata)


def test_a_server_that_would_get_one_image_of_two_is_refused(crai, serve):
    server = serve(judge)
    with pytest.raises(InputError, match="max_images=2"):
        stock("crai", served(server), {"data": str(crai)})
    assert not server.seen
    metrics, _ = stock("crai", served(server, max_images=2), {"data": str(crai)})
    assert metrics["spearman,flexible"] == 1
    assert "<image>" not in server.seen[0].text


def test_a_server_needs_the_chat_template(encqa, serve):
    with pytest.raises(InputError, match="--apply_chat_template"):
        stock("encqa", served(serve(answer_charts)), {"data": str(encqa)}, chat=False)


def test_text_and_image_tasks_cannot_share_a_call(captionqa):
    options = {"data": str(captionqa), "captions": str(captionqa / "captions.json")}
    loaded = load_tasks(["captionqa", "captionqa_caption"], {"tellback": options})
    with pytest.raises(InputError, match="Run them separately"):
        evaluate(lm=ScriptedLM(), task_dict=loaded)


def test_few_shot_is_refused(encqa):
    loaded = load_tasks(["encqa"], {"tellback": {"data": str(encqa)}})
    loaded["tasks"]["encqa"].set_config("num_fewshot", 2)
    with pytest.raises(InputError, match="Leave out --num_fewshot"):
        evaluate(lm=ScriptedLM(), task_dict=loaded)


def test_other_spellings_of_decoding_settings_take_effect(encqa):
    settings = {"max_tokens": 7, "temperature": 0.7}
    stock("encqa", lm := ScriptedLM(), {"data": str(encqa)}, gen_kwargs=settings)
    assert lm.seen[0].settings == {
        "until": [],
        "max_gen_toks": 7,
        "temperature": 0.7,
        "do_sample": True,
    }


def test_mostly_unparsed_replies_are_shown(encqa, caplog):
    stock("encqa", ScriptedLM(lambda _: "zzz"), {"data": str(encqa)})
    assert "UNPARSED (6 of 6" in caplog.text
    assert "0: 'zzz'" in caplog.text


def test_samples_keep_their_documents_and_the_request_cache_is_off(encqa, monkeypatch):
    monkeypatch.setattr("lm_eval.api.task.save_to_cache", lambda **_: pytest.fail("cached"))
    chosen = {"samples": {"encqa": [2, 0]}, "cache_requests": True}
    _, samples = stock("encqa", ScriptedLM(answer_charts), {"data": str(encqa)}, **chosen)
    _, everything = stock("encqa", ScriptedLM(answer_charts), {"data": str(encqa)})
    assert {s["doc_id"]: (s["doc"]["id"], s["resps"]) for s in samples} == {
        at: (everything[at]["doc"]["id"], everything[at]["resps"]) for at in (0, 2)
    }


def test_the_reply_cache_draws_a_warning(encqa, tmp_path, caplog):
    stock("encqa", CachingLM(ScriptedLM(), str(tmp_path / "cache.db")), {"data": str(encqa)})
    assert "--use_cache" in caplog.text


def test_predict_only(encqa):
    loaded = load_tasks(["encqa"], {"tellback": {"data": str(encqa)}})
    loaded["tasks"]["encqa"].override_metric("bypass")
    assert len(evaluate(lm=ScriptedLM(), task_dict=loaded)["samples"]["encqa"]) == 12


def test_a_template_without_a_system_role_keeps_the_instruction(captionqa):
    class NoSystemRole(ScriptedLM):
        def apply_chat_template(self, chat_history, add_generation_prompt=True):
            return json.dumps(chat_history[-1:])

    write_json(
        captionqa / "captions.json", dict.fromkeys(["nat_1", "nat_2", "emb_1"], "<image>{{x}}")
    )
    options = {"data": str(captionqa), "captions": str(captionqa / "captions.json")}
    stock("captionqa", lm := NoSystemRole(), options)
    assert "no explanation.\n\nCaption:\n<\u200bimage>{{x}}\n" in lm.seen[0].text


def test_empty_replies_from_the_harnesss_own_client_are_named(encqa, serve):
    server = serve(lambda s: Raw(200, {"error": "busy"}) if "longest" in s.text else "A")
    with pytest.raises(RunError, match=r"1 missing.*\(0\)"):
        stock("encqa", served(server), {"data": str(encqa)})
