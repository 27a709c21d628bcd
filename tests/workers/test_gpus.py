import pytest

from tellback import InputError
from tellback.models.spec import ModelSpec
from tellback.workers import gpus

EIGHT = list("01234567")
TWO_NODES = [{"GPU": 4}, {"GPU": 4, "CPU": 8}]


def assign_to_engines(args):
    return gpus.assign_to_engines(ModelSpec("vllm", args), EIGHT)


def test_each_rank_gets_its_own_part():
    assert [gpus.assign_to_rank(EIGHT, rank, 2) for rank in (0, 1)] == [list("0123"), list("4567")]
    assert [gpus.assign_to_rank(["3", "5"], rank, 3) for rank in (0, 1, 2)] == [["3"], ["5"], ["3"]]


def test_the_users_choice_of_gpus_is_kept(monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    monkeypatch.setenv(gpus.VISIBLE_DEVICES, "6, GPU-8932f937")
    assert gpus.list_visible() == ["6", "GPU-8932f937"]


@pytest.mark.parametrize(
    ("args", "expected"),
    [
        ({}, [["0"]]),
        ({"device": "cuda:5"}, [["5"]]),
        (
            {"tensor_parallel_size": 2, "data_parallel_size": 3},
            [["0", "1"], ["2", "3"], ["4", "5"]],
        ),
    ],
)
def test_each_vllm_engine_gets_its_own(args, expected):
    assert assign_to_engines(args) == expected


def test_too_few_for_the_engines_is_an_error():
    with pytest.raises(InputError, match=r"12 GPUs.*\b8\b"):
        assign_to_engines({"tensor_parallel_size": 4, "data_parallel_size": 3})


@pytest.mark.parametrize(
    ("backend", "args", "actors", "expected"),
    [
        ("hf", {}, 8, 1),
        ("hf", {"parallelize": True}, 2, 4),
        ("hf", {"device_map": "auto"}, 3, 2),
        ("hf", {"device": "cpu"}, 2, 0),
        ("local-chat-completions", {}, 2, 0),
    ],
)
def test_a_ray_actor_asks_for_what_its_model_uses(backend, args, actors, expected):
    assert gpus.count_for_actor(ModelSpec(backend, args), TWO_NODES, actors) == expected
