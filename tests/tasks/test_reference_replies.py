"""The reference replies, each through the task that would read it."""

import json
import random

from support import read_lines, write_json, write_lines


def test_every_reference_reply_is_read_rightly(reference_data, cli, crai, tmp_path):
    cases = read_lines(reference_data / "replies/cases.jsonl")

    def picked(benchmark, name, case, *flags):
        replies = write_json(tmp_path / "replies.json", {name: case["reply"]})
        done = cli(
            *(
                "score",
                benchmark,
                "--predictions",
                replies,
                "--output_path",
                tmp_path / "out",
                *flags,
            ),
            *("--option", "allow_unfinished=true", "--option", "allow_missing=true"),
        )
        assert done.returncode == 0, done.stderr
        return read_lines(tmp_path / "out/items.jsonl")[-1]["picked"]

    def read(case):
        options, data = case["options"], tmp_path / "data.jsonl"
        if case["type"] == "judge":
            return picked("crai", "img_001_v1", case, "--data", crai)
        if case["type"] == "choice":
            # The video task shuffles with the question's id as its seed, which this undoes.
            order = list(range(len(options)))
            random.Random("v/0").shuffle(order)
            choices = [options[order.index(place)] for place in range(len(options))]
            write_lines(
                data,
                [{"video": "v", "question": "Which?", "choices": choices, "answer": options[0]}],
            )
            return picked("video", "v/0", case, "--data", data)
        kind, truth = ("set", json.dumps(options[:1])) if options else ("numeric", "1")
        row = {
            "task": "filter_values",
            "encoding": "length",
            "image_path": "a.png",
            "answer_type": kind,
        }
        write_lines(
            data,
            [row | {"question": "What is the answer?", "true_label": truth, "options": options}],
        )
        return picked("encqa", "0", case, "--data", data)

    assert [(case["reply"], own) for case in cases if (own := read(case)) != case["right"]] == []
    assert len(cases) == 63
