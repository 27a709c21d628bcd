"""Ask for the blind and the direct score of a reader's step, as `audit questions` does."""

from tellback.captions.controls import CEILING, FLOOR, Controls
from tellback.models.spec import ModelSpec
from tellback.results import kinds
from tellback.results.notes import Note
from tellback.results.unfinished import MOST_UNFINISHED
from tellback.runner.dispatch import Dispatcher
from tellback.runner.plan import Step
from tellback.runner.quiz import SHORT_REPLY, SHUFFLES, Media, Quiz


class ControlRun:
    def __init__(self, step: Step, dispatcher: Dispatcher) -> None:
        self._step, self.scores, self.notes = step, Controls(), list[Note]()
        decoding = step.stage.decoding
        settings = decoding.as_kwargs() | {"max_think_toks": decoding.max_think_toks}
        self._quiz = Quiz(dispatcher, step.stage.task, settings)
        self._ids = [doc["id"] for doc in step.docs]

    def ask_the_model(self, model: ModelSpec) -> None:
        """While it is still loaded for the captions."""
        if CEILING not in self._step.controls or (captioner := self._step.captioner) is None:
            return
        media = Media.of(captioner.stage.task, captioner.docs)
        decoding = SHORT_REPLY.but(max_think_toks=captioner.stage.decoding.max_think_toks)
        answered = self._quiz.answer_directly(model, self._step.docs, media, decoding)
        self.scores.direct = dict(zip(self._ids, (float(bool(x)) for x in answered), strict=True))
        self._note(CEILING, answered.count(None), len(answered))

    def ask_the_reader(self, reader: ModelSpec) -> None:
        if FLOOR not in self._step.controls:
            return
        # It does not depend on the captions, so the checkpoints of a sweep share it.
        guesses = self._step.guesses or self._quiz.guess_blind(reader, self._step.docs)
        self._step.guesses = guesses
        self.scores.blind = dict(zip(self._ids, (g.right / SHUFFLES for g in guesses), strict=True))
        self._note(FLOOR, sum(guess.unparsed for guess in guesses), SHUFFLES * len(guesses))

    def _note(self, control: str, unparsed: int, total: int) -> None:
        if unparsed:
            is_many = unparsed > MOST_UNFINISHED * total
            self.notes.append(
                kinds.CONTROL_UNREAD(
                    count=unparsed, total=total, control=control, is_warning=is_many
                )
            )
