"""Differences in settings, such as decoding, which are footnoted and never block a comparison."""

from collections.abc import Iterator, Sequence

from more_itertools import all_equal

from tellback.models.generation import Decoding
from tellback.models.record import OPERATIONAL_ARGUMENTS, ModelRecord
from tellback.models.settings import drop_neutral_settings
from tellback.results import kinds
from tellback.results.notes import Note
from tellback.tasks.benchmark import TaskRun
from tellback.tasks.control_tasks import CONTROL_OPTIONS
from tellback.utils.errors import excerpt
from tellback.utils.secrets import is_secret_name

Settings = dict[str, object]
# These are deny lists, so that a new argument or option is compared by default.
_MODEL_NAME_ARGUMENTS = {
    *("pretrained", "peft", "lora_local_path", "delta", "processor", "tokenizer", "model"),
    *("revision", "subfolder", "base_url", "gguf_file"),
    *("model_version", "model_name", "model_id"),  # lmms-eval's
}
_ITEM_SELECTION_OPTIONS = {
    *("data", "name", "captions", "split", "allow_missing", "allow_unfinished"),
    *("sample_seed", "questions_per_item"),
}
_OPTION_PREFIX = "option "


def build_settings_notes(runs: Sequence[TaskRun]) -> Iterator[list[Note]]:
    """Yields, for each run, a footnote with its values of the settings in which the runs differ."""
    settings_by_run = list(map(_collect_settings, runs))
    for run_settings in settings_by_run:
        values = {}
        for part, settings in run_settings.items():
            recorded = [other[part] for other in settings_by_run if part in other]
            owner = "the option" if part.startswith(_OPTION_PREFIX) else f"the {part}'s"
            for name in sorted(set().union(*recorded)):
                # A run that does not sample has no seed to differ in.
                relevant = [other for other in recorded if name in other or name != "seed"]
                if settings in relevant and not all_equal(other.get(name) for other in relevant):
                    values[f"{owner} {name}"] = _format_value(settings.get(name))
        text = ", ".join(f"{name} {value}" for name, value in values.items())
        yield [kinds.OTHER_SETTINGS(settings=text, names=", ".join(values))] if values else []


def _format_value(value: object) -> str:
    """Words a setting's value for a footnote, as in "at 0.7" or "unset"."""
    if value is None:
        return "unset"
    return f"at {value}" if isinstance(value, int | float) else f"at {excerpt(value, 40)}"


def _collect_settings(run: TaskRun) -> dict[str, Settings]:
    """Returns a run's recorded settings, keyed by a model's role or by an option's name."""
    record, role = run.record, "captioner" if run.definition.captioning else "model"
    parts: dict[str, Settings] = {}
    if record.model:
        name = run.definition.answered_by if run.definition.is_for_reader else role
        parts[name] = _collect_model_settings(
            record.model, record.asked_generation_kwargs, record.seed
        )
    if record.captioner and run.definition.is_for_reader:
        stage = next((s for s in record.earlier_stages if s.task == record.caption_task), None)
        if stage and stage.decoding:
            parts[role] = _collect_model_settings(record.captioner, stage.decoding, stage.seed)
        elif run.captioning:
            earlier = run.captioning.record
            decoding = earlier.asked_generation_kwargs
            parts[role] = _collect_model_settings(record.captioner, decoding, earlier.seed)
    # An option that an older record lacks is unknown, and not unset, so each is a separate part.
    options = record.options | (record.caption_options or {})
    if not record.scored_from:
        for name in sorted(options.keys() - _ITEM_SELECTION_OPTIONS - set(CONTROL_OPTIONS)):
            if not name.endswith("_column"):  # what was read is compared, and not from where
                parts[_OPTION_PREFIX + name] = {name: options[name]}
    return parts


def _collect_model_settings(
    model: ModelRecord, decoding: Decoding | None, seed: int | None
) -> Settings:
    """Returns the model's arguments and decoding settings that can change its replies."""
    ignored = OPERATIONAL_ARGUMENTS | _MODEL_NAME_ARGUMENTS
    settings: Settings = {
        name: value
        for name, value in {**model.args, **model.processor_args}.items()
        if name not in ignored and not is_secret_name(name)
    }
    if decoding:
        settings |= drop_neutral_settings(decoding.as_kwargs()) | {
            "max_think_toks": decoding.max_think_toks
        }
        if settings.pop("do_sample", False):
            settings["seed"] = seed
    if not model.has_chat_template:
        settings["chat template"] = "off"
    return settings
