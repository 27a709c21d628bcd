"""What, other than the model under test, differs between two results."""

from collections.abc import Iterator, Mapping
from typing import Any

from tellback.analysis.finished import Finished
from tellback.tasks.documents import Doc, essence
from tellback.utils.errors import first_few

_CAPTION_OPTIONS = ("prompt", "prompt_text", "taxonomy", "frames", "fps")
_READER_ARGUMENTS = ("pretrained", "peft", "dtype", "quantization")


def differences(a: Finished, b: Finished) -> list[str]:
    first, second = ({doc["id"]: doc for doc in result.scored.docs} for result in (a, b))
    stamps = [result.scored.docs[0]["tellback"] for result in (a, b)]
    found = list(_settings("", stamps[0], stamps[1], keys=("task", "version")))
    shared = [name for name in first if name in second]
    if unshared := sorted(first.keys() ^ second.keys()):
        found.append(f"data ({len(unshared)} item(s) are in only one: {first_few(unshared, 3)})")
    changed = [
        name
        for name in shared
        if essence(first[name]) != essence(second[name])
        or _both_differ(a.saved.media.get(name), b.saved.media.get(name))
    ]
    if changed:
        found.append(f"data ({len(changed)} item(s) differ: {first_few(changed, 3)})")
    elif a.task == b.task and any(
        _prompts(a, first[n]) != _prompts(b, second[n]) for n in shared[:50]
    ):
        found.append("prompts")
    found += _settings("prompts: ", a.entry, b.entry, keys=["system_instruction"])
    if a.benchmark.caption_task:
        found += _reading_differences(a.entry, b.entry)
    return found


def _both_differ(first: object, second: object) -> bool:
    return bool(first and second and first != second)


def _prompts(result: Finished, doc: Doc) -> list[str]:
    return result.scored.task.texts(doc | {"inputs": doc.get("inputs", {}) | {"caption": ""}})


def _settings(prefix: str, a: Mapping[str, Any], b: Mapping[str, Any], keys: Any) -> Iterator[str]:
    for key in keys:
        if a.get(key) != b.get(key):
            yield f"{prefix}{key} ({a.get(key)} against {b.get(key)})"


def _reading_differences(a: Mapping[str, Any], b: Mapping[str, Any]) -> Iterator[str]:
    if not (a and b):
        yield "readers (one is unknown: keep the results file beside the samples)"
        return
    first, second = a["model"], b["model"]
    if first["name"] != second["name"]:
        yield f"readers ({first['name']} against {second['name']})"
    else:
        both_known = first["revisions"].keys() & second["revisions"].keys() - {"weights"}
        yield from _settings(
            "reader's revision: ", first["revisions"], second["revisions"], both_known
        )
        yield from _settings("reader's ", first["args"], second["args"], _READER_ARGUMENTS)
    decoding = a["generation_kwargs"], b["generation_kwargs"]
    yield from _settings("reader's ", *decoding, keys=sorted({*decoding[0], *decoding[1]}))
    if "captioner" in a and "captioner" in b:
        options = [
            e["options"] | {"prompt": e["options"].get("prompt") or "simple"} for e in (a, b)
        ]
        yield from _settings("caption ", options[0], options[1], keys=_CAPTION_OPTIONS)
