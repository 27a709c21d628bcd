"""Renders tables as LaTeX with booktabs, escaping all data and replies."""

import re
from collections.abc import Iterable, Sequence

from more_itertools import chunked, constrained_batches, flatten
from pylatexenc import latexencode

from tellback.utils.render.cells import ABSENT, Score, collapse_whitespace, format_cell
from tellback.utils.render.tables import (
    Table,
    build_legend,
    group_into_blocks,
    has_blocks,
    list_footnotes,
    select_columns,
)

_MAX_NARROW_COLUMNS, _MAX_COLUMNS, _LINES_PER_PAGE = 4, 12, 44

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
_PREAMBLE = r"""% This file compiles alone.
% In a paper, load booktabs and graphicx, then \input the file or paste a table from it.
\ifdefined\section\def\tellbackend{}\else
  \documentclass{article}\usepackage{booktabs,graphicx}\usepackage[margin=2cm]{geometry}
  \pagestyle{empty}\begin{document}\def\tellbackend{\end{document}}
\fi
"""
# A table that is wider than the text is scaled down to it, where graphicx is loaded.
_SCALE_TO_WIDTH = (
    r"\ifdefined\resizebox\ifdim\wd0>\linewidth\sbox0{\resizebox{\linewidth}{!}{\usebox0}}\fi\fi"
    r"\usebox0"
)


def escape(text: str) -> str:
    """Escapes text for LaTeX. A character with no glyph becomes its code point, like (U+732B)."""
    return str(_ENCODER.unicode_to_latex(collapse_whitespace(text)))


def format_row(cells: Iterable[str]) -> str:
    """Joins escaped cells into one row of a LaTeX tabular."""
    return " & ".join(cells) + r" \\"


def build_tabular(head: Sequence[str], body: Sequence[Sequence[str]]) -> str:
    """Builds a LaTeX tabular from lines of headings and rows of cells, all already escaped."""
    columns = len(body[0]) if body else head[-1].count(" & ") + 1
    lines = [rf"\sbox0{{\begin{{tabular}}{{l{'c' * (columns - 1)}}}", r"\toprule", *head]
    lines += [r"\midrule", *map(format_row, body), r"\bottomrule", r"\end{tabular}}"]
    return "\n".join([*lines, _SCALE_TO_WIDTH])


def build_float(
    caption: str, tabulars: Sequence[str], below: Sequence[str] = (), *, is_wide: bool = False
) -> str:
    """Builds a LaTeX table float from a caption, tabulars and footnotes, all already escaped."""
    kind = "table*" if is_wide else "table"
    lines = [rf"\begin{{{kind}}}[tbp]", r"\centering\small\setlength{\tabcolsep}{4pt}"]
    lines += [rf"\caption{{{caption}}}", r"\smallskip", "\n\\par\\medskip\n".join(tabulars)]
    if below:
        lines += [r"\par\smallskip{\footnotesize", *(rf"{line}\par" for line in below), "}"]
    return "\n".join([*lines, rf"\end{{{kind}}}", ""])


def build_document(table_floats: Sequence[str], comments: Iterable[str] = ()) -> str:
    """Builds a LaTeX file of table floats, which compiles alone or when included in a paper."""
    remarks = "".join(f"% {collapse_whitespace(comment)}\n" for comment in comments)
    # LaTeX can queue only about fifty floats, so the queue is flushed after every twelfth.
    parts = [text if n % 12 else text + "\\clearpage\n" for n, text in enumerate(table_floats, 1)]
    return "\n".join([remarks + _PREAMBLE, *parts, "\\tellbackend\n"])


def render_floats(table: Table) -> list[str]:
    """Renders a table as LaTeX floats. A table that is too wide is split into several panels."""
    caption = escape(" ".join(filter(None, [table["title"], build_legend(table)])))
    below = [
        _format_superscript([mark] if mark else []) + escape(text)
        for mark, text in list_footnotes(table)
    ]
    is_wide = has_blocks(table) and len(table["columns"]) - 1 > _MAX_NARROW_COLUMNS
    panels_per_page = max(1, _LINES_PER_PAGE // (len(table["rows"]) + 4))
    return [
        build_float(caption, list(map(_render_tabular, panels)), below, is_wide=is_wide)
        for panels in chunked(_split_into_panels(table), panels_per_page)
    ]


def _split_into_panels(table: Table) -> list[Table]:
    """Splits a wide table into narrower tables, keeping blocks of columns together if possible."""
    if not has_blocks(table):
        return [table]
    pieces = (
        piece
        for block in group_into_blocks(table)
        for piece in chunked(block.columns, _MAX_COLUMNS)
    )
    batches = constrained_batches(pieces, _MAX_COLUMNS)
    return [select_columns(table, flatten(batch)) for batch in batches]


def _render_tabular(table: Table) -> str:
    names, head = list(table["columns"]), []
    if has_blocks(table):
        titles, rules = [""], []
        for block in group_into_blocks(table):
            title = escape(block.title) + _format_superscript(block.marks)
            titles.append(rf"\multicolumn{{{len(block.columns)}}}{{c}}{{{title}}}")
            rules.append(rf"\cmidrule(lr){{{block.columns[0] + 1}-{block.columns[-1] + 1}}}")
        head = [format_row(titles), " ".join(rules)]
        names[0] = names[0][:1].upper() + names[0][1:]
    body = [list(map(_render_cell, cells)) for cells in table["rows"]]
    return build_tabular([*head, format_row(map(_render_cell, names))], body)


def _render_cell(cell: object) -> str:
    """Renders a cell as LaTeX. A score gets its error and marks, and is bold if best."""
    if not isinstance(cell, Score):
        return "--" if format_cell(cell) == ABSENT else escape(format_cell(cell))
    value = cell.value_text.replace("-", "$-$").replace(ABSENT, "--")
    value = rf"\textbf{{{value}}}" if cell.best else value
    error = rf"{{\scriptsize\,$\pm$\,{cell.error_text}}}" if cell.error_text else ""
    return value + error + _format_superscript(cell.marks, is_tied=cell.tied)


def _format_superscript(marks: Sequence[str], *, is_tied: bool = False) -> str:
    """Returns footnote marks as a LaTeX superscript, with a dagger for a tie with the best."""
    signs = list(map(escape, marks))
    if is_tied:
        signs.insert(0, r"\dag")
    return rf"\textsuperscript{{{','.join(signs)}}}" if signs else ""
