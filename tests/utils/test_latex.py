import shutil
import subprocess

import pytest
from more_itertools import chunked

from tellback.utils.render import latex


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("50% of a_b & {c}", r"50\% of a\_b \& \{c\}"),
        (r"\input x|<y>", r"\textbackslash{}input x\textbar{}\textless{}y\textgreater{}"),
        ("[a]\n*b", "{[}a] {*}b"),
        ("cafe\u0301 Dvořák", r"caf\'e Dvo\v{r}\'ak"),
        ("猫 я ą", "(U+732B) (U+044F) (U+0105)"),
    ],
)
def test_text_stays_text(text, expected):
    assert latex.escape(text) == expected


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="no pdflatex on PATH")
def test_every_character_compiles_and_has_a_glyph(tmp_path):
    codes = [*range(0x3100), 0xD800, 0xFB01, 0xFFFD, *range(0x1D400, 0x1D800), 0x1F42A]
    lines = [latex.escape("".join(map(chr, some))) for some in chunked(codes, 32)]
    floats = [
        latex.build_float(
            some[0], [latex.build_tabular([latex.format_row(["a"])], [[line] for line in some])]
        )
        for some in chunked(lines, 4)
    ]
    (tmp_path / "all.tex").write_text(latex.build_document(floats))
    line = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "all"]
    done = subprocess.run(line, cwd=tmp_path, capture_output=True, errors="replace", text=True)
    assert done.returncode == 0, done.stdout
    assert b"Missing character" not in (tmp_path / "all.log").read_bytes()
