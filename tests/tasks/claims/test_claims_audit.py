"""`tellback audit reader claims` finds the readers that would flatter every caption."""

import pytest

import tellback
from support import claims, write_lines
from support.claims import field
from support.models import ScriptedLM
from tellback import InputError

LISTS = ["complete", "faithful", "divided"]
SOUND = {"contradicted statements found": 1, "unmentioned statements found": 1}


def is_planted(seen):
    """Whether the caption is one of the audit's own."""
    return field(seen, "Caption").startswith(("A ", "Three "))


def read(seen):
    if not is_planted(seen):
        return claims.read(seen)
    thing = field(seen, "Claim").split()[1]
    return "contradicted" if thing in field(seen, "Caption") else "unmentioned"


def write_set(folder, *, references=True):
    rest = "sky is blue. sun is low. sea is calm."
    rows = [
        {"id": n, "claims": [claim], "reference": f"{claim} {rest}" * references}
        for n, claim in enumerate(f"thing{n} is here." for n in range(6))
    ]
    return write_lines(folder / "set.jsonl", rows)


def listing(write):
    """A sound reader, except that it writes its lists in this way."""
    return lambda seen: write(field(seen, "Caption")) if "List the" in seen.text else read(seen)


def audited(data, script, **flags):
    return tellback.audit_reader(data=data, reader=ScriptedLM(script), **flags)["readers"][0]


def test_a_reader_is_told_from_one_that_agrees_to_everything(tmp_path):
    audit = tellback.audit_reader(
        data=write_set(tmp_path),
        reader=ScriptedLM(read),
        second_reader=ScriptedLM(lambda _: "supported"),
    )
    assert (audit["benchmark"], [r["fit"] for r in audit["readers"]]) == ("claims", [True, False])
    sound = audit["readers"][0]
    assert [sound["accuracy"][kind]["value"] for kind in ("true", "empty", "swapped")] == [1, 0, 0]
    assert sound["tests"] == SOUND | {f"{name} lists": 1 for name in LISTS}
    assert ["contradicted statements found", 1, 0] in audit["tables"][0]["rows"]


@pytest.mark.parametrize("instead", ["unmentioned", "no"])
def test_a_reader_that_never_says_contradicted_is_unfit(tmp_path, instead):
    figures = audited(write_set(tmp_path), lambda seen: read(seen).replace("contradicted", instead))
    assert figures["gain"]["value"] == 1
    assert figures["verdict"].endswith(
        "is unfit: it gives the wrong verdict on 100% of plainly contradicted statements."
    )


def test_a_reader_that_takes_silence_for_a_contradiction_is_unfit(tmp_path):
    figures = audited(write_set(tmp_path), lambda s: read(s).replace("unmentioned", "contradicted"))
    assert figures["verdict"].endswith(
        "is unfit: it gives the wrong verdict on 100% of plainly unmentioned statements."
    )


def test_empty_lists_are_neither_faithful_nor_unfaithful(tmp_path):
    figures = audited(write_set(tmp_path), listing(lambda _: "none"))
    assert figures["tests"]["faithful lists"] is None


@pytest.mark.parametrize(
    ("write", "failed"),
    [
        (lambda _: "Sky is.\nSun is.", ["complete"]),
        (lambda caption: f"{caption}\n{' '.join('abcdefghijk')}", ["faithful"]),
        (lambda caption: caption, ["divided"]),
        (lambda _: "none", ["complete", "divided"]),
        (lambda caption: caption.replace(". ", ".\n") * 9, ["complete", "divided"]),  # runs away
    ],
)
def test_a_reader_whose_lists_are_not_the_caption_is_unfit(tmp_path, write, failed):
    figures = audited(write_set(tmp_path), listing(write))
    assert [name for name in LISTS if figures["tests"][f"{name} lists"] == 0] == failed
    assert figures["verdict"].count("100% of its lists") == len(failed)
    assert not figures["fit"]


def test_each_caption_is_listed_once_and_a_second_audit_asks_nothing(tmp_path):
    readers = [ScriptedLM(read), ScriptedLM(read)]
    for reader in readers:
        given = {"reader_args": "model=reader", "output_path": tmp_path / "audit"}
        tellback.audit_reader(data=write_set(tmp_path), reader=reader, **given)
    assert sum("List the" in seen.text for seen in readers[0].seen) == 6
    assert readers[1].seen == []


def test_lists_are_tested_only_where_a_run_would_make_them(tmp_path):
    captions = tmp_path / "captions.csv"
    captions.write_text("id,caption\n" + "".join(f"{n},thing{n} is here.\n" for n in range(6)))
    data = write_set(tmp_path, references=False)
    figures = audited(data, listing(lambda _: "none"), captions=captions)
    assert (figures["fit"], figures["tests"]) == (True, SOUND)


def test_a_variant_is_tested_with_its_own_prompt(tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/terse.yaml").write_text(
        f"task: terse\ninclude: {tellback.path()}/claims/claims.yaml\ndescription: Be terse.\n"
    )
    reader = ScriptedLM(read)
    audit = tellback.audit_reader(
        "terse", data=write_set(tmp_path), reader=reader, include_path=tmp_path / "mine"
    )
    assert audit["readers"][0]["tests"] == SOUND
    assert {seen.system for seen in reader.seen} == {"Be terse."}


@pytest.mark.parametrize(
    ("given", "asked", "found"),
    [(["A."], 24, [0, 1]), (["A?"], 48, [1, 0]), (["A.", "B?"], 72, [0, 1, 1, 0])],
)
def test_verdicts_are_tested_in_the_forms_that_the_set_has(tmp_path, given, asked, found):
    rows = [{"id": n, "claims": given, "reference": f"thing{n} is here."} for n in range(2)]
    reader = ScriptedLM(lambda seen: "false" if "Question: " in seen.text else "unmentioned")
    audit = tellback.audit_reader(data=write_lines(tmp_path / "s.jsonl", rows), reader=reader)
    assert sum(map(is_planted, reader.seen)) == asked
    assert list(audit["readers"][0]["tests"].values())[: -len(LISTS)] == found


def test_the_words_of_a_chinese_list_are_its_characters(tmp_path):
    rows = [{"id": n, "claim": n, "reference": f"有一只{n}。它很小。它在睡觉。"} for n in "猫狗"]
    data = write_lines(tmp_path / "s.jsonl", rows)
    figures = audited(data, listing(lambda caption: caption.replace("。", "\n")))
    assert [figures["tests"][f"{name} lists"] for name in LISTS] == [1, 1, 1]


def test_a_set_of_references_alone_is_told_what_it_lacks(tmp_path):
    (data := tmp_path / "set.csv").write_text("image,reference\n0.png,sky is blue.\n")
    with pytest.raises(InputError, match=r"'claim'.*claim_column=COLUMN\.$"):
        tellback.audit_reader("claims", data=data, reader=ScriptedLM(read))


def test_a_readers_task_without_controls_is_told_why_it_cannot_be_audited(tmp_path):
    (tmp_path / "bare.yaml").write_text(
        f"task: bare\ninclude: {tellback.path()}/claims/claims.yaml\ncontrols: []\n"
    )
    with pytest.raises(InputError, match="controls"):
        tellback.audit_reader("bare", reader=ScriptedLM(read), include_path=tmp_path)
