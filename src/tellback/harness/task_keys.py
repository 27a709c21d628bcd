"""The keys that a task's YAML file may have."""

from collections.abc import Callable, Mapping

from tellback.utils.errors import InputError, unknown

_TELLBACK_KEYS = (
    *("class", "options", "documents", "metrics", "headline", "qualifier"),
    *("requests_per_document", "generation_defaults", "title", "reads_only_whole_answers", "unit"),
    *("answered_by", "reads", "documents_from", "controls", "control", "control_documents"),
    *("runs_away", "replaces", "is_own_set", "own_title", "known_reply", "reader_checks"),
)
HARNESS_KEYS = (
    *("task", "task_alias", "description", "doc_to_text", "doc_to_image", "doc_to_target"),
    *("generation_kwargs", "filter_list", "process_results", "metadata", "unsafe_code"),
)
# These have no effect on a task that generates with no examples in its prompt.
_IDLE_KEYS = ("tag", "test_split", "fewshot_config", "fewshot_delimiter", "target_delimiter")
_FIXED = {"output_type": "generate_until", "num_fewshot": 0, "repeats": 1}
_REPLACEMENTS = {
    "documents": (
        "dataset_path",
        "dataset_name",
        "dataset_kwargs",
        "custom_dataset",
        "process_docs",
    ),
    "metrics": ("metric_list",),
    "doc_to_text": ("doc_to_choice", "gen_prefix", "use_prompt"),
}


def check_keys(config: Mapping[str, object], error: Callable[[str], InputError]) -> None:
    """`error` puts the file's name before a problem."""
    known = (*_TELLBACK_KEYS, *HARNESS_KEYS, *_IDLE_KEYS, *_FIXED)
    for key, value in config.items():
        for instead in (
            replacement for replacement, replaced in _REPLACEMENTS.items() if key in replaced
        ):
            raise error(f"tellback tasks do not take `{key}`. Use `{instead}` instead.")
        if key not in known:
            raise error(str(unknown("key", key, known)))
        if value != _FIXED.get(key, value):
            raise error(f"tellback tasks only support `{key}: {_FIXED[key]}`.")
    if config.get("doc_to_text") is None:
        raise error("has no `doc_to_text`. Add the prompt.")
    pair = ("process_results", "metrics")
    hooks = ("documents_from", "runs_away", "known_reply", "reader_checks", *pair)
    named = [key for key in hooks if config.get(key) is not None]
    for key in ("documents", *named, *(pair if set(pair) & set(named) else ())):
        if not callable(config.get(key)):
            name = config.get(key) or f"hooks.{key}"
            raise error(f"needs a hook, such as `{key}: !function {name}`.")
