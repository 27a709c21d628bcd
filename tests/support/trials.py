"""Seeded trials of each kind of verdict: how often it is given for equal models, and for unequal.

The tests run a few trials of each, and perf/false_positives.py runs many.
"""

import random
import re
from collections import defaultdict
from itertools import combinations

from more_itertools import chunked

import tellback
from support.models import ScriptedLM
from support.rated import write_table
from support.ratings import write_ratings
from support.world import World, read, state_facts
from tellback.analysis.comparison import compare
from tellback.analysis.contest import Contest, compute_round_sizes
from tellback.analysis.loading import load_runs
from tellback.analysis.scoreboard import build_scoreboard
from tellback.tasks.documents import Documents, get_unit_id
from tellback.tasks.registry import Registry

SKILL, LOW_SKILL = 0.7, 0.1


def compare_checkpoints(world, count, seed=0):
    """Sweeps `count` equal checkpoints and a worse one. Returns, for each kind of verdict, whether
    each trial gave it: first among the equal ones, and then against the worse one."""
    scripts = {f"equal{n}": world.build_model(f"{seed} {n}", SKILL) for n in range(count)}
    scripts["worse"] = world.build_model(f"{seed} worse", LOW_SKILL)
    assert world.run(scripts)["failed"] == {}
    runs = {run.name: run for run in load_runs([world.folder / "sweep"], Registry())}
    worse, equal = runs.pop("worse"), list(runs.values())
    false, true = defaultdict(list), defaultdict(list)
    for pair in combinations(equal, 2):
        record_pair(false, pair)
    for run in equal:
        record_pair(true, (run, worse))
    for field in chunked(equal, 4):
        false["behind the leader of four"].append(is_anyone_behind(field))
        true["behind the leader of four"].append(is_anyone_behind([*field[:3], worse]))
    return false, true


def record_pair(verdicts, runs):
    compared = compare(runs, allow_different=False)
    verdicts["better in compare"].append(" is better than " in compared["verdict"])
    verdicts["clearly ahead in the table"].append("clearly ahead" in compared["table"]["verdict"])
    verdicts["stopped in a race"].append(is_anyone_stopped(runs))
    if groups := compared["groups"]:
        rows = [row for row in groups if row["group"] == groups[0]["group"]]
        verdicts["different in a group"].append(any((row["p"] or 1) < 0.05 for row in rows))
    for gap in compared["gaps"]:
        low, high = gap["wrong"]["ci95"]
        verdicts["more often wrong"].append(not low <= 0 <= high)


def is_anyone_behind(runs):
    board = build_scoreboard(runs, ["headline"], allow_different=False)
    return not all(row["cells"][0]["best"] or row["cells"][0]["tied"] for row in board["rows"])


def is_anyone_stopped(runs):
    """Applies the race's own rule to ever larger samples of the stored results."""
    order, names = Documents(runs[0].scored.docs).order, [run.name for run in runs]
    contest = Contest(names, compute_round_sizes(len(order)))
    while contest.list_remaining(names):
        sample = set(order[: contest.sizes[contest.next_round]])
        observed = {
            run.name: run.scored.restrict(
                {d["id"] for d in run.scored.docs if get_unit_id(d) in sample}
            )
            for run in runs
        }
        contest.record_round({"task": {name: part.observed() for name, part in observed.items()}})
    return any(map(contest.get_defeats, names))


def draw_ratings(seed, signal, effects=(0, 0.8, 1.6, 1.6)):
    """Thirty prompts of four generators. People and the judge each have a taste for some prompts.
    The judge sees `signal` times what people see beyond the generator."""
    rng, rows = random.Random(seed), []
    for prompt in range(30):
        liking, taste = rng.gauss(0, 0.5), rng.gauss(0, 0.5)
        for generator, effect in enumerate(effects):
            own = liking + rng.gauss(0, 0.6)
            rows.append(
                {"image": f"{prompt}_{generator}.png", "prompt": f"Scene {prompt}"}
                | {"generator": generator, "part": "train" if prompt < 10 else "test"}
                | {"human": 2 + effect + own, "j": signal * own + taste + rng.gauss(0, 0.5)}
            )
    return rows


def score_ratings(folder, rows, options=None, **flags):
    table, options = write_table(folder / "ratings.csv", rows), {"judge": "j"} | (options or {})
    return tellback.score("ratings", table, data=table, options=options, **flags)


def beats_control(folder, rows, **flags):
    calibration = score_ratings(folder, rows, calibrate=True, **flags)["calibration"]
    return " is better than the control" in calibration["verdict"]


def try_cross_validation(folder, seed, is_real):
    return beats_control(folder, draw_ratings(seed, 2 * is_real), covariate="generator")


def try_cross_validation_alone(folder, seed, is_real):
    return beats_control(folder, draw_ratings(seed, 2 * is_real, effects=[0] * 4))


def try_train_split(folder, seed, is_real):
    rows = draw_ratings(seed, 2 * is_real)
    return beats_control(folder, rows, covariate="generator", split="part")


def try_crai_calibration(folder, seed, is_real):
    root = write_ratings(folder / "crai", seed, judge_noise=0.02 if is_real else None, dev=30)
    judged = {"train": root / "train/judge.tsv", "apply": root / "dev/judge.tsv"}
    return tellback.calibrate(data=root, **judged)["difference"]["better"]


def try_raters_place(folder, seed, is_real):
    """The judge is a fourth rater like the others, or else rates at random."""
    rng, rows = random.Random(seed), []
    for prompt in range(30):
        liking, tastes = rng.gauss(0, 1), [rng.gauss(0, 0.5) for _ in range(4)]
        for generator in range(4):
            quality = 10 + liking + rng.gauss(0, 0.5)
            ratings = [quality + taste + rng.gauss(0, 0.5) for taste in tastes]
            row = {"image": f"{prompt}_{generator}.png", "prompt": f"Scene {prompt}"}
            row |= dict(zip("abcj", ratings, strict=True))
            rows.append(row | ({"j": rng.random()} if is_real else {}))
    verdict = score_ratings(folder, rows, {"raters": "a,b,c"})["table"]["verdict"]
    return "agrees with the others clearly" in verdict


def try_varied_prompt(folder, seed, is_real):
    """One checkpoint captions under two prompts, which are equally good or are not."""
    world = World("captionqa", folder / f"vary{seed}{is_real}", 30)
    for prompt, skill in {"One": SKILL, "Two": LOW_SKILL if is_real else SKILL}.items():
        script = world.build_model(f"{seed} {prompt}", skill)
        world.run({"model": script}, prompt, options={"prompt_text": prompt})
    verdict = tellback.table(world.folder / "One", world.folder / "Two", vary="prompt")["verdict"]
    low, high = map(float, re.search(r"minus .* interval (\S+) to (\S+),", verdict).groups())
    return not low <= 0 <= high


def try_equal_length(folder, seed, is_real):
    """The first caption is longer. Cut to one length, both are equally good or are not."""
    world = World("claims", folder / f"cut{seed}{is_real}", 30)
    long = world.build_model(f"{seed} long", SKILL)
    short = world.build_model(f"{seed} short", LOW_SKILL if is_real else SKILL)
    scripts = {"long": long, "short": lambda seen: " ".join(short(seen).split()[:6])}
    return "keeps its lead" in world.run(scripts, options={"word_limits": 6})["table"]["verdict"]


def try_audit(folder, seed, is_real):
    """The reader reads the caption, or else gives each caption's questions a random answer."""
    world = World("answers", folder / f"audit{seed}{is_real}", 20)

    def guess(seen):
        if "Given answer" in seen.text:
            return read(seen)
        image = random.Random(f"{seed} {seen.text.partition('Question')[0]}").randrange(20)
        seen.text = f'Caption: "{" ".join(state_facts(image))}"\n{seen.text.splitlines()[-1]}'
        return read(seen)

    reader = ScriptedLM(read if is_real else guess)
    return tellback.audit_reader("answers", data=world.options["data"], reader=reader)["fit"]


# Each trial takes a folder, a seed and whether there is a real difference. With its level:
OTHER_VERDICTS = {
    "better than the control, cross-validated": (try_cross_validation, 0.025),
    "better than the mean rating, cross-validated": (try_cross_validation_alone, 0.025),
    "better than the control, on a split": (try_train_split, 0.025),
    "better than the control, on CRAI": (try_crai_calibration, 0.025),
    "unlike a human rater": (try_raters_place, 0.05),
    "an effect of the prompt": (try_varied_prompt, 0.05),
    "a lead at equal length": (try_equal_length, 0.05),
    "a fit reader": (try_audit, 0.05),
}
