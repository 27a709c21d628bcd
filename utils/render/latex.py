"""LaTeX tables with booktabs, in which data and replies stay text."""

import re
from collections.abc import Iterable, Sequence

from more_itertools import chunked, constrained_batches, flatten
from pylatexenc import latexencode

from tellback.utils.render.cells import ABSENT, Score, cell_text, one_line
from tellback.utils.render.tables import (
    Table,
    blocks,
    has_blocks,
    legend,
    marked_footnotes,
    with_columns,
)

_MOST_NARROW_COLUMNS, _MOST_COLUMNS, _LINES_OF_A_PAGE = 4, 12, 44

# Many of pylatexenc's macros need a package or another font encoding, and would stop pdfLaTeX.
# These characters need neither.
_HAS_GLYPH = re.compile(
    r"(?![«»ÐðÞþĄąĐđĘęĦħĮįĿŀŉŊŋŦŧŲų])[ -~¡-žΑ-ΡΣ-Ωα-ω–—‘’“”†‡•…€™←↑→↓−≈≠≤≥]"  # noqa: RUF001
)
_MACROS = {
    code: macro
    for code, macro in latexencode.get_builtin_uni2latex_dict().items()
    if _HAS_GLYPH.match(chr(code))
} | str.maketrans(
    {
        "<": r"\textless",
        ">": r"\textgreater",
        "|": r"\textbar",  # the default font has a dash in its place
        "[": "{[}",  # after a row's end, these two would be read as arguments
        "*": "{*}",
    }
)
_ENCODER = latexencode.UnicodeToLatexEncoder(
    conversion_rules=[latexencode.UnicodeToLatexConversionRule(latexencode.RULE_DICT, _MACROS)],
    replacement_latex_protection="braces-after-macro",
    unknown_char_policy=lambda character: f"(U+{ord(character):04X})",
    unknown_char_warning=False,
)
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


def escaped(text: str) -> str:
    """Text as LaTeX. A character with no glyph becomes its code point, such as (U+732B)."""
    return str(_ENCODER.unicode_to_latex(one_line(text)))


def row(cells: Iterable[str]) -> str:
    return " & ".join(cells) + r" \\"


def tabular(head: Sequence[str], body: Sequence[Sequence[str]]) -> str:
    """`head` and `body` must be escaped already."""
    columns = len(body[0]) if body else head[-1].count(" & ") + 1
    lines = [rf"\sbox0{{\begin{{tabular}}{{l{'c' * (columns - 1)}}}", r"\toprule", *head]
    return "\n".join(
        [*lines, r"\midrule", *map(row, body), r"\bottomrule", r"\end{tabular}}", _FITTED]
    )


def float_of(
    caption: str, tabulars: Sequence[str], below: Sequence[str] = (), *, is_wide: bool = False
) -> str:
    """A table float. All arguments must be escaped already."""
    kind = "table*" if is_wide else "table"
    lines = [rf"\begin{{{kind}}}[tbp]", r"\centering\small\setlength{\tabcolsep}{4pt}"]
    lines += [rf"\caption{{{caption}}}", r"\smallskip", "\n\\par\\medskip\n".join(tabulars)]
    if below:
        lines += [r"\par\smallskip{\footnotesize", *(rf"{line}\par" for line in below), "}"]
    return "\n".join([*lines, rf"\end{{{kind}}}", ""])


def document(floats: Sequence[str], comments: Iterable[str] = ()) -> str:
    remarks = "".join(f"% {one_line(comment)}\n" for comment in comments)
    # LaTeX can queue only about fifty floats, so the queue is flushed after every twelfth.
    parts = [table + "\\clearpage\n" * (n % 12 == 0) for n, table in enumerate(floats, 1)]
    return "\n".join([remarks + _OPENING, *parts, "\\tellbackend\n"])


def floats(table: Table) -> list[str]:
    """Blocks that would be scaled down too far continue in a panel below, or in another float."""
    caption = escaped(" ".join(filter(None, [table["title"], legend(table)])))
    below = [
        _raised([mark] if mark else []) + escaped(text) for mark, text in marked_footnotes(table)
    ]
    is_wide = has_blocks(table) and len(table["columns"]) - 1 > _MOST_NARROW_COLUMNS
    panels_per_page = max(1, _LINES_OF_A_PAGE // (len(table["rows"]) + 4))
    return [
        float_of(caption, list(map(_tabular_of, panels)), below, is_wide=is_wide)
        for panels in chunked(_panels(table), panels_per_page)
    ]


def _panels(table: Table) -> list[Table]:
    if not has_blocks(table):
        return [table]
    pieces = (piece for block in blocks(table) for piece in chunked(block.columns, _MOST_COLUMNS))
    batches = constrained_batches(pieces, _MOST_COLUMNS)
    return [with_columns(table, flatten(batch)) for batch in batches]


def _tabular_of(table: Table) -> str:
    names, head = list(table["columns"]), []
    if has_blocks(table):
        titles, rules = [""], []
        for block in blocks(table):
            title = escaped(block.title) + _raised(block.marks)
            titles.append(rf"\multicolumn{{{len(block.columns)}}}{{c}}{{{title}}}")
            rules.append(rf"\cmidrule(lr){{{block.columns[0] + 1}-{block.columns[-1] + 1}}}")
        head = [row(titles), " ".join(rules)]
        names[0] = names[0][:1].upper() + names[0][1:]
    body = [list(map(_cell, cells)) for cells in table["rows"]]
    return tabular([*head, row(map(_cell, names))], body)


def _cell(cell: object) -> str:
    if not isinstance(cell, Score):
        return "--" if cell_text(cell) == ABSENT else escaped(cell_text(cell))
    value = cell.value_text.replace("-", "$-$").replace(ABSENT, "--")
    value = rf"\textbf{{{value}}}" if cell.best else value
    error = rf"{{\scriptsize\,$\pm$\,{cell.error_text}}}" if cell.error_text else ""
    return value + error + _raised(cell.marks, is_tied=cell.tied)


def _raised(marks: Sequence[str], *, is_tied: bool = False) -> str:
    signs = [r"\dag"] * is_tied + list(map(escaped, marks))
    return rf"\textsuperscript{{{','.join(signs)}}}" if signs else ""
