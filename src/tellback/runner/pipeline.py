"""The pipeline that a run, a sweep, a race and an audit all use."""

import logging
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from more_itertools import map_reduce

from tellback.runner.evaluation import Evaluation, Outcome
from tellback.runner.saving import record_attempt, reuse_result, save_first_captions, save_result
from tellback.tasks.definition import ROLES, Role
from tellback.utils.errors import TellbackError
from tellback.utils.secrets import redact

logger = logging.getLogger(__name__)


def run_pipeline(
    evaluations: Sequence[Evaluation],
    while_loaded: Callable[[Role, Sequence[Outcome]], None] | None = None,
) -> list[Outcome]:
    """Generates and scores the replies of every stage, and commits each evaluation's result if it
    has a destination. A failure ends only its own evaluation, whose outcome then has the error.

    All checkpoints answer before the reader does, and the reader before the checker, so that each
    model is loaded once. `while_loaded` is called each time that a model has answered a
    checkpoint's stages.
    """
    outcomes = [Outcome(evaluation) for evaluation in evaluations]
    others_go_on = len(outcomes) > 1
    for outcome in outcomes:
        with _isolate_failure(outcome, others_go_on):
            if outcome.evaluation.destination and not reuse_result(outcome):
                record_attempt(outcome.evaluation)
    _announce_stages([outcome.evaluation for outcome in outcomes if outcome.is_pending])

    by_checkpoint = map_reduce(outcomes, lambda outcome: outcome.evaluation.runner)
    for role in ROLES:
        for runner, of_checkpoint in by_checkpoint.items():
            pending = [outcome for outcome in of_checkpoint if outcome.is_pending]
            for outcome in pending:
                with _isolate_failure(outcome, others_go_on):
                    for stage in outcome.evaluation.list_stages(role):
                        earlier = outcome.answered[stage.reads] if stage.reads else None
                        outcome.answered[stage.label] = runner.run_stage(stage, earlier)
            if while_loaded and pending:
                while_loaded(role, pending)
            for outcome in pending:
                if outcome.evaluation.destination and not outcome.error:
                    with _isolate_failure(outcome, others_go_on):
                        if outcome.has_all_replies:
                            save_result(outcome)
                        else:
                            save_first_captions(outcome)
    return outcomes


def raise_first_failure(outcomes: Sequence[Outcome]) -> None:
    """Raises the error of the first evaluation that failed, if any did."""
    for outcome in outcomes:
        if outcome.error:
            raise outcome.error


def describe_failure(error: Exception) -> str:
    """Returns an error's message without any API key, and with its type if it is not tellback's."""
    kind = "" if isinstance(error, TellbackError) else f"{type(error).__name__}: "
    return redact(f"{kind}{error}")


def _announce_stages(evaluations: Sequence[Evaluation]) -> None:
    """Tells the progress display and the workers which stages will run, and in what order."""
    for role in ROLES:
        for evaluation in evaluations:
            for stage in evaluation.list_stages(role):
                evaluation.runner.get_model(stage).announce_stage(stage)


@contextmanager
def _isolate_failure(outcome: Outcome, others_go_on: bool) -> Iterator[None]:
    """Stores any error in the outcome and in the run folder's index, instead of raising it."""
    try:
        yield
    except Exception as error:  # a damaged checkpoint can fail anywhere in its libraries
        outcome.error = error
        cause: BaseException | None = error
        while cause:  # a traceback's local variables would keep the model in GPU memory
            traceback.clear_frames(cause.__traceback__)
            cause = cause.__context__
        message = describe_failure(error)
        record_attempt(outcome.evaluation, error=message)
        if others_go_on:
            logger.warning("%s failed, and the others go on: %s", outcome.evaluation.name, message)
