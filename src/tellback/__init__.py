"""Tasks for lm-evaluation-harness that measure what a vision-language model really saw."""

from tellback.pipeline.auditing import audit_questions, audit_reader
from tellback.pipeline.calibrating import calibrate
from tellback.pipeline.charting import charts
from tellback.pipeline.comparing import compare, report
from tellback.pipeline.exporting import export
from tellback.pipeline.questioning import questions
from tellback.pipeline.rescoring import score
from tellback.pipeline.running import run
from tellback.tasks.definition import tasks_path as path
from tellback.utils.errors import InputError, RunError, TellbackError

__all__ = [
    "InputError",
    "RunError",
    "TellbackError",
    "audit_questions",
    "audit_reader",
    "calibrate",
    "charts",
    "compare",
    "export",
    "path",
    "questions",
    "report",
    "run",
    "score",
]
