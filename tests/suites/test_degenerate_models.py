"""No degenerate model leads a sound one on any headline, and every metric can be compared."""

import pytest

import tellback
from support.world import TASKS, World, build_degenerate_models


@pytest.fixture(params=TASKS)
def world(request, tmp_path):
    return World(request.param, tmp_path, 24)


def test_no_degenerate_model_leads(world):
    sound = world.build_model(0, 0.8)
    swept = world.run({"sound": sound} | build_degenerate_models(world, sound))
    assert all("has no score" in why for why in swept["failed"].values()), swept["failed"]
    [place] = [at for at, column in enumerate(swept["table"]["columns"]) if column["is_headline"]]
    sign = 1 if swept["table"]["columns"][place]["higher_is_better"] else -1
    cells = {row["run"]: row["cells"][place] for row in swept["table"]["rows"]}
    scores = {name: sign * c["value"] for name, c in cells.items() if c["value"] is not None}
    assert scores["sound"] == max(scores.values()), scores
    # Only those that say all that the sound model says may come close to it.
    close = {name for name, cell in cells.items() if cell["best"] or cell["tied"]}
    assert close <= {"sound", "repeated", "padded"}, scores
    assert "random" in scores


def test_every_metric_compares_and_constant_models_race(world):
    sound = world.build_model(0, 0.8)
    constants = {
        name: build_degenerate_models(world, sound)["constant"] for name in ("first", "second")
    }
    raced = world.run(constants, "race", race=True)
    assert (raced["failed"], len(raced["runs"])) == ({}, 2)
    swept = world.run({"sound": sound, "other": world.build_model(1, 0.3)})
    # A metric that is repeated for each label of a group is tried for one label.
    names = [key.partition(",")[0] for key in swept["runs"][0]["metrics"] if "_stderr," not in key]
    for name in {
        name.rpartition("_")[0] + "_" if "_" in name else name: name for name in names
    }.values():
        [pair] = tellback.compare(world.folder / "sweep", metric=name)["pairs"]
        assert pair["metric"].startswith(f"{name},")
