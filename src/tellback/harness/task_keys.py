"""The keys that a task's YAML file may have."""

from collections.abc import Callable, Mapping

from tellback.utils.errors import InputError, unknown_name_error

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
_IGNORED_KEYS = ("tag", "test_split", "fewshot_config", "fewshot_delimiter", "target_delimiter")
_FIXED = {"output_type": "generate_until", "num_fewshot": 0, "repeats": 1}
_REPLACEMENTS = {
    **dict.fromkeys(("dataset_path", "dataset_name", "dataset_kwargs"), "documents"),
    **dict.fromkeys(("custom_dataset", "process_docs"), "documents"),
    **dict.fromkeys(("doc_to_choice", "gen_prefix", "use_prompt"), "doc_to_text"),
    "metric_list": "metrics",
}


def check_keys(config: Mapping[str, object], error: Callable[[str], InputError]) -> None:
    """Raises `error(message)` for an unknown, unsupported or missing key in a task's config."""
    known = (*_TELLBACK_KEYS, *HARNESS_KEYS, *_IGNORED_KEYS, *_FIXED)
    for key, value in config.items():
        if key in _REPLACEMENTS:
            raise error(f"tellback tasks do not take `{key}`. Use `{_REPLACEMENTS[key]}` instead.")
        if key not in known:
            raise error(str(unknown_name_error("key", key, known)))
        if value != _FIXED.get(key, value):
            raise error(f"tellback tasks only support `{key}: {_FIXED[key]}`.")
    if config.get("doc_to_text") is None:
        raise error("has no `doc_to_text`. Add the prompt.")
    pair = ("process_results", "metrics")
    hooks = ("documents_from", "runs_away", "known_reply", "reader_checks", *pair)
    present = [key for key in hooks if config.get(key) is not None]
    if set(pair) & set(present):  # each of these two needs the other
        present += pair
    for key in ("documents", *present):
        if not callable(config.get(key)):
            name = config.get(key) or f"hooks.{key}"
            raise error(f"needs a hook, such as `{key}: !function {name}`.")
