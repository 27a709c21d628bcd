"""Finds the files that make up a checkpoint: its weights, adapter, processor and chat template."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from more_itertools import unique_everseen

from tellback.models.checkpoint import layout
from tellback.models.checkpoint.places import (
    ADAPTER_CONFIG,
    CONFIG,
    TOKENIZER_CONFIG,
    File,
    Place,
    find_place,
)
from tellback.utils.errors import InputError, RunError, TellbackError, join_few
from tellback.utils.files import digest
from tellback.utils.files.remembered import hash_files

PATH_ARGUMENTS = ("pretrained", "peft", "lora_local_path", "delta", "processor", "tokenizer")
# In the order in which transformers prefers them.
_TEMPLATE_FILES = ("chat_template.jinja", TOKENIZER_CONFIG)
_PROCESSOR_TEMPLATE_FILES = ("processor_config.json", "chat_template.json", *_TEMPLATE_FILES)
_NAMED_STEPS = ("best", "last", "latest", "final")
_BASE_MODEL_KEY = "base_model_name_or_path"


class CheckpointChangedError(RunError):
    """A checkpoint's files were rewritten or deleted after the run had begun."""


@dataclass(frozen=True)
class Sources:
    """The places and the files that the parts of one checkpoint are loaded from."""

    weights: Place
    weight_files: list[str]
    adapter: Place | None
    is_adapter_named: bool  # or else it was found in the folder of the weights
    processor: Place | None  # only for a vision model
    tokenizer: Place | None
    templates: list[File]  # where a chat template may be, the nearest first
    unexplained: list[File]  # files of weights that are not loaded
    delta: Place | None = None

    @property
    def adapter_files(self) -> list[str]:
        return layout.list_adapter_files(self.adapter) if self.adapter else []

    def revisions(self) -> dict[str, str]:
        """Returns the version of each part: a hub commit, or a digest of the files that load."""
        names = self.weight_files or layout.list_weight_files(self.weights)  # in any format
        names = [*names, *self.weights.match_files(*layout.MODEL_SETTINGS, *layout.CODE)]
        parts = {"pretrained": _compute_revision(self.weights.get_files(names))}
        if self.adapter:
            # The base model's path may be corrected without changing the model.
            settings = self.adapter.read_json(ADAPTER_CONFIG) | {_BASE_MODEL_KEY: None}
            parts["peft"] = _compute_revision(self.adapter.get_files(self.adapter_files), settings)
        if self.delta:
            delta_files = self.delta.get_files(layout.list_weight_files(self.delta))
            parts["delta"] = _compute_revision(delta_files)
        if (processor := _compute_revision(self._list_prompt_files())) != parts["pretrained"]:
            parts["processor"] = processor
        return parts

    def processor_revision(self) -> object:
        """Returns a fingerprint of all the files that the processor or tokenizer loads."""
        config_files = self.weights.get_files(self.weights.match_files(CONFIG, *layout.CODE))
        files = [*self._list_prompt_files(), *config_files]
        return _compute_revision(files), tuple((file.place.subfolder, file.name) for file in files)

    def _list_prompt_files(self) -> list[File]:
        """Returns the files of the processor, the tokenizer and the chat templates."""
        patterns = [
            (self.processor, layout.PROCESSOR_FILES),
            (self.tokenizer, (*layout.TOKENIZER_FILES, *layout.TOKENIZER_SETTINGS)),
        ]
        files = [File(p, name) for p, names in patterns if p for name in p.match_files(*names)]
        return [*files, *self.templates]


def _compute_revision(files: Sequence[File], settings: object = None) -> str:
    """Returns the commit that all the files are from, or else a digest of their content."""
    commits = list(unique_everseen(file.place.commit for file in files))
    if len(commits) == 1 and commits[0]:
        return commits[0]
    local_digests = hash_files(file.path for file in files if not file.place.commit)
    contents = [[file.name, file.place.commit or local_digests[file.path]] for file in files]
    return "content " + digest([contents, settings])


@dataclass(frozen=True)
class SourceFinder:
    """Finds a checkpoint's files from a model's arguments."""

    args: Mapping[str, Any]
    flag: str
    is_vlm: bool  # it needs a processor, and not only a tokenizer

    def find_sources(self) -> Sources:
        """Locates the checkpoint's weights, adapter, processor, tokenizer and chat templates."""
        weights = self._find_named_place("pretrained")
        adapter = self._find_named_place("peft", "lora_local_path")
        assert weights
        if adapter and not layout.list_adapter_files(adapter):
            raise InputError(
                f"peft={adapter} has no adapter. Name a folder with {ADAPTER_CONFIG} and "
                "adapter_model.safetensors."
            )
        if adapter and self.args.get("delta"):
            raise InputError(f"{self.flag} has both peft and delta. Leave one out.")
        if ADAPTER_CONFIG in weights.files and not layout.list_model_files(weights, self.args):
            if adapter:
                raise InputError(
                    f"pretrained={weights} is itself an adapter. Write pretrained=BASE,"
                    "peft=ADAPTER, or leave out peft."
                )
            weights, adapter = self._find_base_model(weights), weights
        is_named, files = adapter is not None, layout.list_model_files(weights, self.args)
        adapter = adapter or (self._find_adapter_inside(weights) if files else None)
        near = [weights, *_list_parent_places(weights)]
        if adapter:
            near = [adapter, *_list_parent_places(adapter), *near]
        processor, places = self._find_prompt_places(near)
        return Sources(
            weights,
            files,
            adapter,
            is_named,
            processor,
            next(filter(_has_tokenizer, places), None),
            self._find_templates(places),
            self._find_unexplained_files(weights, files, adapter),
            self._find_named_place("delta"),
        )

    def check_named_places(self) -> None:
        """Raises if the argument `processor` or `tokenizer` names a folder that has neither."""
        for key in ("processor", "tokenizer"):
            place = self._find_named_place(key)
            if place and not (_has_tokenizer(place) or _has_processor(place)):
                raise InputError(f"{key}={place} in {self.flag} has no {key}. Check the name.")

    @property
    def _ignore_patterns(self) -> str:
        """The value of the argument `ignore_weights`."""
        return str(self.args.get("ignore_weights") or "")

    def _find_named_place(self, *keys: str) -> Place | None:
        """Returns the folder or hub repository in the first of these arguments that is set."""
        if (key := next((key for key in keys if self.args.get(key)), None)) is None:
            return None
        revision = self.args.get("revision") if key != "processor" else None
        name = str(self.args[key])
        return find_place(key, name, str(revision) if revision else None, self.args, self.flag)

    def _find_base_model(self, adapter: Place) -> Place:
        """Returns the base model that an adapter's config names. Raises if it cannot be found."""
        if not layout.list_adapter_files(adapter):
            raise layout.no_model_error(adapter, f"pretrained={adapter}")
        settings = adapter.read_json(ADAPTER_CONFIG)
        name, revision = settings.get(_BASE_MODEL_KEY), settings.get("revision")
        try:
            return find_place("base", str(name or "?"), revision, self.args, self.flag)
        except TellbackError:
            why = "that does not name its base model"
            if name:
                why = (
                    f"whose {ADAPTER_CONFIG} names the base model {name}, which was found neither "
                    "here nor on the hub"
                )
            raise InputError(
                f"{adapter} is an adapter {why}. "
                f"Name the base in {self.flag}: pretrained=BASE,peft={adapter}."
            ) from None

    def check_adapter_is_complete(self, adapter: Place | None) -> None:
        """Raises if weights that were trained with the adapter are only in the folder above it.
        LLaVA saves those weights only when training ends."""
        if adapter is None or layout.list_adapter_files(adapter)[1:]:
            return
        for parent in _list_parent_places(adapter):
            for name in layout.list_adapter_files(parent)[1:]:
                if not layout.is_ignored(name, self._ignore_patterns):
                    raise InputError(
                        f"{adapter} has only the adapter, but {parent}/{name} shows that other "
                        "weights were trained with it. Save those with each checkpoint, or name "
                        f"{parent}. If they were not trained, add ignore_weights={name} to "
                        f"{self.flag}."
                    )

    def _find_adapter_inside(self, weights: Place) -> Place | None:
        """Returns the adapter inside a checkpoint's folder, if any. Raises if there are several.
        verl saves the untrained weights, with the adapter in a subfolder."""
        folders = layout.list_adapter_folders(weights, self._ignore_patterns)
        if len(folders) > 1:
            raise InputError(
                f"{weights} has several adapters: {join_few(name or '.' for name in folders)}. "
                f"Choose one with peft=FOLDER in {self.flag}."
            )
        return weights.descend(folders[0]) if folders else None

    def _find_prompt_places(self, near: list[Place]) -> tuple[Place | None, list[Place]]:
        """Returns the processor's place, and the places to try for a tokenizer and a chat template.
        `near` lists the checkpoint's own places, the nearest first."""
        tokenizer = self._find_named_place("tokenizer")
        processor = self._find_named_place("processor")
        # A trainer may save only some parts, such as a tokenizer with new tokens. Those are kept.
        first = next((p for p in near if _has_processor(p) or _has_tokenizer(p)), None)
        is_whole = (
            first
            and _has_processor(first)
            and _has_tokenizer(first)
            and self._find_templates([first])
        )
        kept = first if self.is_vlm and not is_whole else None
        places = list(unique_everseen(filter(None, [tokenizer, kept, processor, *near])))
        return next(filter(_has_processor, places), None) if self.is_vlm else None, places

    def _find_templates(self, places: list[Place]) -> list[File]:
        """Returns the files that hold a chat template, up to the first usable one."""
        names = _PROCESSOR_TEMPLATE_FILES if self.is_vlm else _TEMPLATE_FILES
        files = (File(place, name) for place in places for name in names if name in place.files)
        templates = []
        for file in files:
            if template := read_template(file):
                templates.append(file)
                if not self.is_vlm or "image" in template:  # no later one is needed
                    break
        return templates

    def _find_unexplained_files(
        self, weights: Place, files: Sequence[str], adapter: Place | None
    ) -> list[File]:
        """Returns the weight files that are neither loaded nor known to be something else."""
        family, unexplained = weights.read_json(CONFIG).get("model_type"), []
        loaded = {weights: list(files)} if weights.commit is None else {}
        if adapter:
            if _is_same_place(weights, adapter):
                loaded = {weights: [*files, *layout.list_adapter_files(adapter)]}
            else:
                loaded[adapter] = layout.list_adapter_files(adapter)
        # Without the argument `variant`, transformers would load these.
        default_files = layout.list_model_files(weights, {}) if self.args.get("variant") else []
        for place, names in loaded.items():
            others = layout.list_unexplained_files(
                place, [*names, *default_files], family, self._ignore_patterns
            )
            unexplained += place.get_files(others)
        return unexplained


def read_template(file: File) -> str | None:
    """Returns the chat template in a Jinja or JSON file, or None if the file has none."""
    if not file.name.endswith(".json"):
        return file.path.read_text(encoding="utf-8")
    template = file.place.read_json(file.name).get("chat_template")
    if isinstance(template, list):
        template = {entry["name"]: entry["template"] for entry in template}
    return template.get("default") if isinstance(template, dict) else template


def _is_same_place(one: Place, other: Place) -> bool:
    """Returns whether both are the same local folder, or the same hub repository and commit."""
    are_local = one.commit is None and other.commit is None
    return Path(one.name).samefile(other.name) if are_local else one == other


def _list_parent_places(place: Place) -> list[Place]:
    """Returns the parent of a training step's folder, where the processor may be saved."""
    folder = Path(place.name).resolve()
    is_beside_steps = folder.name in _NAMED_STEPS and any(folder.parent.glob("checkpoint-*"))
    if place.commit or not (folder.name.startswith("checkpoint") or is_beside_steps):
        return []
    files = sorted(path.name for path in folder.parent.iterdir() if path.is_file())
    return [Place(str(folder.parent), tuple(files))]


def _has_tokenizer(place: Place) -> bool:
    return bool(place.match_files(*layout.TOKENIZER_FILES))


def _has_processor(place: Place) -> bool:
    return bool(place.match_files(*layout.PROCESSOR_FILES))
