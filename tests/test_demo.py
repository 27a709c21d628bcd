import json
import math

import pytest

from support import command


@pytest.mark.real_model
def test_the_demo_scores_every_benchmark_and_says_that_it_is_a_demo(tmp_path):
    done = command("demo", "--json", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    results = json.loads(done.stdout)
    assert [result["benchmark"] for result in results] == ["captionqa", "encqa", "video", "crai"]
    assert all(math.isfinite(result["metrics"][result["headline"]]) for result in results)
    assert all("demo set" in result["notes"][0] for result in results)
    assert results[0]["metrics"]["acc,official"] > 0.5
    assert "synthetic" in results[-1]["calibration"]["notes"][0]
    assert (tmp_path / results[0]["files"]["report"]).read_text().count("This is a demo set") == 4
