"""LaTeX tables with booktabs, in which data and replies stay text."""

import re
import unicodedata
from collections.abc import Iterable, Sequence

_SPELLINGS = {symbol: f"\\{symbol}" for symbol in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # after a row's end it would be read as an argument
    "*": "{*}",
    "−": "$-$",
    "×": r"$\times$",
    "±": r"$\pm$",
    "·": r"$\cdot$",
    "↓": r"$\downarrow$",
    "†": r"\dag{}",
    "…": r"\dots{}",
    "–": "--",
    "’": "'",
}
_TYPESET = re.compile("[ -~ßøØæÆœŒłŁ]|[A-Za-z][\u0300-\u0303\u0308\u030a\u0327]")
# Only a class defines \section, so the file compiles alone and also under \input in a paper.
_OPENING = r"""% This file compiles alone.
% In a paper, load booktabs and graphicx, then \input the file or paste a table from it.
\ifdefined\section\def\tellbackend{}\else
  \documentclass{article}\usepackage{booktabs,graphicx}\usepackage[margin=2cm]{geometry}
  \pagestyle{empty}\begin{document}\def\tellbackend{\end{document}}
\fi
"""
# A table that is wider than the text is scaled down to it, where graphicx is loaded.
_FITTED = (
    r"\ifdefined\resizebox\ifdim\wd0>\linewidth\sbox0{\resizebox{\linewidth}{!}{\usebox0}}\fi\fi"
    r"\usebox0"
)


def one_line(text: str) -> str:
    return re.sub(r"[\s\x00-\x1f\x7f-\x9f]+", " ", text)


def escaped(text: str) -> str:
    """pdfLaTeX stops at a character that it has no glyph for, so such a one becomes its code."""

    def spelled(character: str) -> str:
        if character in _SPELLINGS:
            return _SPELLINGS[character]
        is_known = ord(character) < 0x100 or character in "œŒłŁ"
        if is_known and _TYPESET.fullmatch(unicodedata.normalize("NFD", character)):
            return character
        return f"(U+{ord(character):04X})"

    return "".join(map(spelled, unicodedata.normalize("NFC", one_line(text))))


def row(cells: Iterable[str]) -> str:
    return " & ".join(cells) + r" \\"


def tabular(head: Sequence[str], body: Sequence[Sequence[str]]) -> str:
    """Both are LaTeX already, as are the arguments of `float_of`."""
    columns = len(body[0]) if body else head[-1].count(" & ") + 1
    lines = [rf"\sbox0{{\begin{{tabular}}{{l{'c' * (columns - 1)}}}", r"\toprule", *head]
    return "\n".join(
        [*lines, r"\midrule", *map(row, body), r"\bottomrule", r"\end{tabular}}", _FITTED]
    )


def float_of(
    caption: str, tabulars: Sequence[str], below: Sequence[str] = (), *, is_wide: bool = False
) -> str:
    kind = "table*" if is_wide else "table"
    lines = [rf"\begin{{{kind}}}[tbp]", r"\centering\small\setlength{\tabcolsep}{4pt}"]
    lines += [rf"\caption{{{caption}}}", r"\smallskip", "\n\\par\\medskip\n".join(tabulars)]
    if below:
        lines += [r"\par\smallskip{\footnotesize", *(rf"{line}\par" for line in below), "}"]
    return "\n".join([*lines, rf"\end{{{kind}}}", ""])


def document(floats: Sequence[str], comments: Iterable[str] = ()) -> str:
    remarks = "".join(f"% {one_line(comment)}\n" for comment in comments)
    # LaTeX holds only some fifty floats that wait for a place.
    parts = [own + "\\clearpage\n" * (n % 12 == 0) for n, own in enumerate(floats, 1)]
    return "\n".join([remarks + _OPENING, *parts, "\\tellbackend\n"])
