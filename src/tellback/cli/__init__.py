"""The `tellback` command."""

import io
import os
import sys
import traceback

import typer

from tellback.cli import analyse, author, evaluate, flags
from tellback.utils.errors import TellbackError
from tellback.utils.logs import ignore_broken_pipes, log_to_standard_error, replace_control_codes
from tellback.utils.secrets import redact

app = typer.Typer(
    help="Measure what a vision-language model really saw.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
_EVALUATION = (evaluate.demo, evaluate.path, evaluate.run, evaluate.score)
_ANALYSIS = (analyse.table, analyse.compare, analyse.items, analyse.report, analyse.calibrate)
for command in (*_EVALUATION, *_ANALYSIS, analyse.export, author.questions, author.charts):
    app.command()(command)
audit = typer.Typer(no_args_is_help=True, rich_markup_mode=None)
audit.command("reader")(author.audit_reader)
audit.command("questions")(author.audit_questions)
app.add_typer(audit, name="audit", help="Check whether a reader or a question set is reliable.")


def main() -> None:
    """Runs the command line, and prints any error without API keys."""
    ignore_broken_pipes()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # so that an ASCII locale can print results
    log_to_standard_error()
    try:
        flags.guard_api_keys(sys.argv[1:])
        app(prog_name="tellback")
    except Exception as error:
        is_expected = isinstance(error, TellbackError | OSError)
        shows_traceback = not is_expected or os.environ.get("TELLBACK_TRACEBACK")
        message = traceback.format_exc() if shows_traceback else f"Error: {error}"
        print(replace_control_codes(redact(message)), file=sys.stderr)
        sys.exit(getattr(error, "exit_status", 1))
