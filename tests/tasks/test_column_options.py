"""A task gets `NAME_column` by declaring the option, with no other code."""

import pytest
from pydantic import create_model

from tellback.tasks.answers import hooks as answers
from tellback.tasks.answers.data import AnswersOptions
from tellback.tasks.captionqa import hooks as captionqa
from tellback.tasks.captionqa.data import CaptionQAOptions
from tellback.tasks.claims import hooks as claims
from tellback.tasks.claims.data import ClaimsOptions
from tellback.tasks.encqa import hooks as encqa
from tellback.tasks.options import Options
from tellback.tasks.video import hooks as video
from tellback.tasks.video.data import VideoOptions


@pytest.mark.parametrize(
    ("base", "build", "column", "fields"),
    [
        (CaptionQAOptions, captionqa.build_question_documents, "question", "id=a A=x B=y answer=A"),
        (VideoOptions, video.build_question_documents, "question", "video=a.mp4 A=x B=y answer=A"),
        (AnswersOptions, answers.build_question_documents, "question", "id=a answer=red"),
        (ClaimsOptions, claims.build_claim_documents, "claim", "id=a"),
        (
            Options,
            encqa.build_documents,
            "question",
            "true_label=1 answer_type=numeric task=t encoding=e",
        ),
    ],
)
def test_a_declared_option_names_the_column(tmp_path, base, build, column, fields):
    names, cells = zip(*(field.split("=") for field in fields.split()), strict=True)
    (data := tmp_path / "set.csv").write_text(f"text,{','.join(names)}\nWhy?,{','.join(cells)}\n")
    option = f"{column}_column"
    declared = create_model("Declared", __base__=base, **{option: (str | None, None)})
    docs = build(declared.parse({"data": data, option: "text"}), inputs=False)
    assert [doc["question"] for doc in docs] == ["Why?"]
