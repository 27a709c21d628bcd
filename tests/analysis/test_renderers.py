import copy
import io
import json
import pickle
import re
import shutil
import subprocess

import pytest
from rich.console import Console

from tellback.analysis.report.html_table import HtmlTable
from tellback.analysis.report.page import build_template_environment
from tellback.utils.files import to_utf8_json
from tellback.utils.render import latex
from tellback.utils.render.cells import (
    ABSENT,
    Delta,
    Heading,
    Interval,
    Number,
    PValue,
    RunName,
    Score,
    Unit,
)
from tellback.utils.render.tables import Table, table_to_csv, to_markdown
from tellback.utils.render.terminal import print_table

SHARE, PLAIN = Unit.SHARE, Unit.PLAIN
TABLE = Table(
    title="All <kinds>",
    columns=[
        "run",
        Heading("acc", "set_1", marks=["a"], is_headline=True),
        Heading("error", "set_1", marks=["a"], lower_is_better=True),
        *(Heading(name, "rest") for name in ("value", "gap", "95%", "other")),
    ],
    rows=[
        [
            RunName("step-9", step=9),
            Score(0.8333, 0.078, SHARE, best=True),
            Score(-0.25, None, PLAIN),
            Number(0.5, SHARE),
            Delta(0.117, SHARE),
            Interval([-0.01, 0.2], SHARE, signed=True),
            PValue(0.04996),
        ],
        [
            RunName("=b|<i>"),
            Score(0.05, 0.1, SHARE, tied=True, marks=["b"]),
            ABSENT,
            0.5,
            7,
            Interval([0.1, 0.2]),
            None,
        ],
    ],
    footnotes={"a": "A 5% subset.", "b": "Unofficial."},
)
LEGEND = (
    "Shares are percentages, with ± one standard error. {}, and † marks those that a paired test "
    "cannot tell apart from it. ↓ means that lower is better."
)


def terminal_lines(table, width=200):
    print_table(table, Console(file=(printed := io.StringIO()), width=width))
    return [line.rstrip() for line in printed.getvalue().splitlines()]


def test_terminal():
    assert terminal_lines(TABLE) == [
        "",
        "All <kinds>",
        "        set_1 [a]                  rest",
        "run     acc               error ↓  value    gap  95%                  other",
        "step-9  83.3 ± 7.8*       -0.250   50.0%  +11.7  -1.0 to +20.0   p = 0.0499",
        "=b|<i>   5.0 ± 10.0† [b]  –        0.500      7  0.100 to 0.200           –",
        "",
        LEGEND.format("* marks the best"),
        "[a] A 5% subset.",
        "[b] Unofficial.",
    ]


def test_a_block_that_does_not_fit_the_terminal_continues_below():
    assert [line.split()[:2] for line in terminal_lines(TABLE, 60) if line.startswith("run")] == [
        ["run", "acc"],
        ["run", "value"],
    ]


def test_markdown():
    title, table, *below = to_markdown([TABLE]).strip().split("\n\n")
    header, _, *rows = re.sub(" +", " ", table).splitlines()
    assert title == r"**All \<kinds\>**"
    assert [header, *rows] == [
        r"| run | set\_1 \[a\]: acc | error ↓ | rest: value | gap | 95% | other |",
        "| step-9 | **83.3 ± 7.8** | -0.250 | 50.0% | +11.7 | -1.0 to +20.0 | p = 0.0499 |",
        r"| =b\|\<i\> | 5.0 ± 10.0† [b] | – | 0.500 | 7 | 0.100 to 0.200 | – |",
    ]
    assert below == [LEGEND.format("The best is bold"), r"\[a\] A 5% subset.", r"\[b\] Unofficial."]


def test_csv():
    assert table_to_csv(TABLE).splitlines() == [
        "run,step,set_1 acc,set_1 acc stderr,set_1 acc rank,"
        "set_1 error,set_1 error stderr,set_1 error rank,"
        "rest value,rest gap,gap low,gap high,rest other,table,footnotes",
        "step-9,9,83.33,7.8,best,-0.25,,,50.0,11.7,-1.0,20.0,0.04996,All <kinds>,"
        "set_1: A 5% subset.",
        "'=b|<i>,,5.0,10.0,tied,,,,0.5,7,0.1,0.2,,All <kinds>,"
        "set_1: A 5% subset. set_1: Unofficial.",
    ]


def test_latex():
    (text,) = latex.render_floats(TABLE)
    assert r"\caption{All \textless{}kinds\textgreater{} Shares are percentages" in text
    assert text.partition("\\toprule\n")[2].partition("\\bottomrule")[0].splitlines() == [
        r" & \multicolumn{2}{c}{set\_1\textsuperscript{a}} & \multicolumn{4}{c}{rest} \\",
        r"\cmidrule(lr){2-3} \cmidrule(lr){4-7}",
        r"Run & acc & error \textdownarrow{} & value & gap & 95\% & other \\",
        r"\midrule",
        r"step-9 & \textbf{83.3}{\scriptsize\,$\pm$\,7.8} & $-$0.250 & 50.0\% & +11.7 & "
        r"-1.0 to +20.0 & p = 0.0499 \\",
        r"=b\textbar{}\textless{}i\textgreater{} & "
        r"5.0{\scriptsize\,$\pm$\,10.0}\textsuperscript{\dag,b} & -- & 0.500 & 7 & "
        r"0.100 to 0.200 & -- \\",
    ]
    assert r"\textsuperscript{a}A 5\% subset.\par" in text


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="no pdflatex on PATH")
def test_the_latex_compiles(tmp_path):
    (tmp_path / "all.tex").write_text(latex.build_document(latex.render_floats(TABLE)))
    line = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "all"]
    done = subprocess.run(line, cwd=tmp_path, capture_output=True, errors="replace", text=True)
    assert done.returncode == 0, done.stdout


def test_html():
    shown = HtmlTable(TABLE, {(0, 1): "#items"})
    page = str(build_template_environment().get_template("parts.html").module.table(shown))
    assert re.findall(r"<t[hd](?: [^>]*)?>(.*?)</t[hd]>", page) == [
        *("run", "set_<wbr>1<sup>a</sup>", "rest"),
        *("acc", "error ↓", "value", "gap", "95%", "other"),
        *("step-9", '<a href="#items"><span>83.3</span> <small>±7.8</small></a>'),
        *("<span>-0.250</span>", "50.0%", "+11.7", "-1.0 to +20.0", "p = 0.0499"),
        *("=b|&lt;i&gt;", "<span>5.0<sup>†,b</sup></span> <small>±10.0</small>"),
        *("–", "0.500", "7", "0.100 to 0.200", "–"),
    ]
    assert page.count('class="first headline best"') == 1
    assert LEGEND.format("The best is bold") + "<br>[a] A 5% subset.<br>[b] Unofficial." in page


def test_a_table_is_plain_json_and_draws_when_read_back():
    stored = json.loads(json.dumps(TABLE))
    assert stored == TABLE == json.loads(to_utf8_json(TABLE))
    assert stored["rows"][0][:5] == ["step-9", "83.3 ± 7.8*", "-0.250", 0.5, 0.117]
    assert "83.3 ± 7.8*" in "".join(terminal_lines(stored))
    assert "83.3 ± 7.8*" in table_to_csv(stored)
    assert r"83.3 ± 7.8\*" in to_markdown([stored])
    assert "0.500" in latex.render_floats(stored)[0]


def test_a_copy_keeps_its_types():
    for other in (copy.deepcopy(TABLE), pickle.loads(pickle.dumps(TABLE))):
        assert to_markdown([other]) == to_markdown([TABLE])


def test_a_hooks_uneven_rows_are_drawn():
    table = Table(title="Counts", columns=["label", "n"], rows=[["a", 1, "extra"], ["total"]])
    assert [line.split() for line in terminal_lines(table)[-2:]] == [["a", "1", "extra"], ["total"]]
    assert table_to_csv(table).splitlines() == [
        "label,n,,table",
        "a,1,extra,Counts",
        "total,,,Counts",
    ]
    page = build_template_environment().get_template("parts.html").module.table(HtmlTable(table))
    assert "<tr><th>a</th><td>1</td><td>extra</td></tr>" in page


def test_a_column_wider_than_the_terminal_loses_no_text():
    name = "a_heading_that_is_wider_than_the_terminal"
    table = Table(title="", columns=["run", Heading(name, "set")], rows=[["step-9", 0.5]])
    lines = terminal_lines(table, 20)
    assert max(map(len, lines)) <= 20
    assert name in "".join(lines).replace("run", "").replace(" ", "")


@pytest.mark.parametrize("width", [30, 60, 100])
def test_long_titles_and_names_stay_within_the_terminal(width):
    columns = [Heading("acc", f"{'a long name of a set ' * 4}{n}", marks=["a"]) for n in range(3)]
    scores = [Score(0.5, 0.1, Unit.SHARE)] * 3
    table = Table(title="", columns=["run", *columns], rows=[[RunName("x" * 90), *scores]])
    lines = [line for line in terminal_lines(table, width) if "standard error" not in line]
    assert max(map(len, lines)) <= width
    assert sum("50.0 ± 10.0" in line for line in lines) == 3
