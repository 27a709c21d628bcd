# ruff: noqa: RUF001
import pytest

import tellback
from support import write_json
from tellback.models.reply import Reply
from tellback.utils.answers import read_choice

OPTIONS = ["红色", "绿色", "维生素A", "不确定"]


@pytest.mark.parametrize(
    ("reply", "letter"),
    [
        ("答案是B", "B"),
        ("故选A。", "A"),
        ("答案是Ｂ", "B"),
        ("选b", "B"),
        ("答案：C", "C"),
        ("正确答案是**B**（绿色）。", "B"),
        ("B是正确的，所以选B", "B"),
        ("猫不是黑色的，所以答案是B。", "B"),
        ("根据caption，答案是B", "B"),
        ("他穿着T恤，答案是B", "B"),
        ("答案是C，维生素A", "C"),
        ("选D 不确定", "D"),
        ("正解はCです。", "C"),
        ("정답은 B입니다.", "B"),
        ("Правильный ответ B.", "B"),
        ("الإجابة هي D", "D"),
        ("A不对。答案是\\boxed{B}", "B"),
        ("答案是B。图中没有红色。", "B"),
        ("选B因为猫不是黑色的", "B"),
        ("A或B", None),
        ("A 或 B", None),
        ("可能是A，也可能是B", None),
        ("答案不是B", None),
        ("B 不对", None),
        ("Это не B", None),
        ("答案是B吗？", None),
        ("答案是E", None),
        ("答案是B：红色", None),
        ("这是3D图像", None),
        ("他穿着T恤", None),
    ],
)
def test_a_reply_in_another_script(reply, letter):
    expected = "ABCD".index(letter) if letter else None
    assert read_choice(reply, OPTIONS, question="他的T恤是什么颜色？") == expected


def test_only_the_flexible_filter_reads_it(tmp_path):
    (data := tmp_path / "set.csv").write_text("id,question,A,B,answer\n1,Is it?,Both A and B,x,B")
    replies = write_json(tmp_path / "replies.json", {"1/0": "答案是B"})
    metrics = tellback.score("captionqa", replies, data=data)["metrics"]
    assert (metrics["acc,flexible"], metrics["unparsed,official"]) == (1, 1)


def test_replies_with_one_text_are_read_by_their_own_boxes():
    boxed = ["<|begin_of_box|>A<|end_of_box|> or B", "A or <|begin_of_box|>B<|end_of_box|>"]
    replies = [Reply(text).split_off_reasoning() for text in boxed]
    assert replies[0] == replies[1]
    assert [read_choice(reply, ["red", "blue"]) for reply in [*replies, "A or B"]] == [0, 1, None]
