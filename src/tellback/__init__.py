"""Tasks for lm-evaluation-harness that measure what a vision-language model really saw."""

from tellback.commands.analyse import compare, report, table
from tellback.commands.audit import audit_questions, audit_reader
from tellback.commands.export import export
from tellback.commands.items import items
from tellback.commands.questions import questions
from tellback.commands.run import run
from tellback.commands.score import score
from tellback.tasks.crai.calibration.command import calibrate
from tellback.tasks.encqa.charts.command import charts
from tellback.tasks.registry import path
from tellback.training import CaptionScorer
from tellback.utils.errors import InputError, RunError, TellbackError

__all__ = [
    "CaptionScorer",
    "InputError",
    "RunError",
    "TellbackError",
    "audit_questions",
    "audit_reader",
    "calibrate",
    "charts",
    "compare",
    "export",
    "items",
    "path",
    "questions",
    "report",
    "run",
    "score",
    "table",
]
