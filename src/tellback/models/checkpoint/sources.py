"""Which files make a checkpoint's model: its weights, adapter, processor and chat template."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from more_itertools import unique_everseen

from tellback.models.checkpoint import layout
from tellback.models.checkpoint.places import (
    ADAPTER_CONFIG,
    CONFIG,
    TOKENIZER_CONFIG,
    Place,
    find_place,
)
from tellback.utils.errors import InputError, RunError, TellbackError, first_few
from tellback.utils.files import digest
from tellback.utils.files.remembered import content_digests

NAMING_ARGUMENTS = ("pretrained", "peft", "lora_local_path", "delta", "processor", "tokenizer")
# In the order in which transformers prefers them.
_TEMPLATE_FILES = ("chat_template.jinja", TOKENIZER_CONFIG)
_TEMPLATE_FILES_OF_A_PROCESSOR = ("processor_config.json", "chat_template.json", *_TEMPLATE_FILES)
_KEPT_STEPS = ("best", "last", "latest", "final")
_BASE = "base_model_name_or_path"


class CheckpointChangedError(RunError):
    """A checkpoint's files were rewritten or deleted after the run had begun."""


class File(NamedTuple):
    place: Place
    name: str

    @property
    def path(self) -> Path:
        return self.place.path(self.name)

    def __str__(self) -> str:
        return f"{self.place}/{self.name}"


@dataclass(frozen=True)
class Sources:
    weights: Place
    weight_files: list[str]
    adapter: Place | None
    is_adapter_named: bool  # or else it was found in the folder of the weights
    processor: Place | None  # only for a model that sees
    tokenizer: Place | None
    templates: list[File]  # where a chat template may be, the nearest first
    unexplained: list[File]  # files of weights that are not loaded
    delta: Place | None = None

    @property
    def adapter_files(self) -> list[str]:
        return layout.adapter_files(self.adapter) if self.adapter else []

    def revisions(self) -> dict[str, str]:
        """What each part is now: a commit of the hub, or a digest of the files that load."""
        own = self.weight_files or layout.weight_files(self.weights)  # of another library
        own = [*own, *self.weights.matching(*layout.MODEL_SETTINGS, *layout.CODE)]
        parts = {"pretrained": _revision(File(self.weights, name) for name in own)}
        if self.adapter:
            # The base model's path may be corrected without changing the model.
            settings = self.adapter.settings(ADAPTER_CONFIG) | {_BASE: None}
            files = (File(self.adapter, name) for name in self.adapter_files)
            parts["peft"] = _revision(files, settings)
        if self.delta:
            parts["delta"] = _revision(File(self.delta, n) for n in layout.weight_files(self.delta))
        if (prompting_now := _revision(self._prompting_files())) != parts["pretrained"]:
            parts["processor"] = prompting_now
        return parts

    def processor_revision(self) -> object:
        """Identifies every file that loading the processor or the tokenizer reads."""
        own = [File(self.weights, name) for name in self.weights.matching(CONFIG, *layout.CODE)]
        files = [*self._prompting_files(), *own]
        return _revision(files), tuple((file.place.subfolder, file.name) for file in files)

    def _prompting_files(self) -> list[File]:
        patterns = [
            (self.processor, layout.PROCESSOR_FILES),
            (self.tokenizer, (*layout.TOKENIZER_FILES, *layout.TOKENIZER_SETTINGS)),
        ]
        files = [File(p, name) for p, names in patterns if p for name in p.matching(*names)]
        return [*files, *self.templates]


def _revision(files: Iterable[File], settings: object = None) -> str:
    """Returns the commit that all the files are from, or else a digest of their content."""
    listed = list(files)
    commits = list(unique_everseen(file.place.commit for file in listed))
    if len(commits) == 1 and commits[0]:
        return commits[0]
    here = content_digests(file.path for file in listed if not file.place.commit)
    contents = [[file.name, file.place.commit or here[file.path]] for file in listed]
    return "content " + digest([contents, settings])


@dataclass(frozen=True)
class SourceFinder:
    args: Mapping[str, Any]
    flag: str
    sees: bool  # it needs a processor, and not only a tokenizer

    def sources(self) -> Sources:
        weights, adapter = self._named("pretrained"), self._named("peft", "lora_local_path")
        assert weights
        if adapter and not layout.adapter_files(adapter):
            raise InputError(
                f"peft={adapter} has no adapter. Name a folder with {ADAPTER_CONFIG} and "
                "adapter_model.safetensors."
            )
        if adapter and self.args.get("delta"):
            raise InputError(f"{self.flag} has both peft and delta. Leave one out.")
        if ADAPTER_CONFIG in weights.files and not layout.model_files(weights, self.args):
            if adapter:
                raise InputError(
                    f"pretrained={weights} is itself an adapter. Write pretrained=BASE,"
                    "peft=ADAPTER, or leave out peft."
                )
            weights, adapter = self._base(weights), weights
        is_named, files = adapter is not None, layout.model_files(weights, self.args)
        adapter = adapter or (self._adapter_in(weights) if files else None)
        near = [p for place in (adapter, weights) if place for p in (place, *_above(place))]
        processor, places = self._prompting(near)
        return Sources(
            weights,
            files,
            adapter,
            is_named,
            processor,
            next(filter(_has_tokenizer, places), None),
            self._templates(places),
            self._unexplained(weights, files, adapter),
            self._named("delta"),
        )

    def check_named_places(self) -> None:
        """One that has nothing to give would be passed over without a word."""
        for key in ("processor", "tokenizer"):
            if (place := self._named(key)) and not (_has_tokenizer(place) or _has_processor(place)):
                raise InputError(f"{key}={place} in {self.flag} has no {key}. Check the name.")

    @property
    def _ignored(self) -> str:
        return str(self.args.get("ignore_weights") or "")

    def _named(self, *keys: str) -> Place | None:
        if (key := next((key for key in keys if self.args.get(key)), None)) is None:
            return None
        revision = self.args.get("revision") if key != "processor" else None
        name = str(self.args[key])
        return find_place(key, name, str(revision) if revision else None, self.args, self.flag)

    def _base(self, adapter: Place) -> Place:
        if not layout.adapter_files(adapter):
            raise layout.holds_no_model(adapter, f"pretrained={adapter}")
        settings = adapter.settings(ADAPTER_CONFIG)
        name, revision = settings.get(_BASE), settings.get("revision")
        try:
            return find_place("base", str(name or "?"), revision, self.args, self.flag)
        except TellbackError:
            why = (
                f"whose {ADAPTER_CONFIG} names the base model {name}, which was found neither here "
                "nor on the hub"
            )
            raise InputError(
                f"{adapter} is an adapter {why if name else 'that does not name its base model'}. "
                f"Name the base in {self.flag}: pretrained=BASE,peft={adapter}."
            ) from None

    def check_is_complete(self, adapter: Place | None) -> None:
        """LLaVA saves what it trains beside an adapter only when training ends."""
        if adapter is None or layout.adapter_files(adapter)[1:]:
            return
        for parent in _above(adapter):
            for name in layout.adapter_files(parent)[1:]:
                if not layout.is_ignored(name, self._ignored):
                    raise InputError(
                        f"{adapter} has only the adapter, but {parent}/{name} shows that other "
                        "weights were trained with it. Save those with each checkpoint, or name "
                        f"{parent}. If they were not trained, add ignore_weights={name} to "
                        f"{self.flag}."
                    )

    def _adapter_in(self, weights: Place) -> Place | None:
        """verl saves the untrained weights, and the training in a folder below them."""
        found = layout.adapters_in(weights, self._ignored)
        if len(found) > 1:
            raise InputError(
                f"{weights} has several adapters: {first_few(name or '.' for name in found)}. "
                f"Choose one with peft=FOLDER in {self.flag}."
            )
        return weights.below(found[0]) if found else None

    def _prompting(self, near: list[Place]) -> tuple[Place | None, list[Place]]:
        """The processor's place, and the places to try for a tokenizer and a chat template."""
        tokenizer, processor = self._named("tokenizer"), self._named("processor")
        # A trainer may save only some parts, such as a tokenizer with new tokens. Those are kept.
        first = next((p for p in near if _has_processor(p) or _has_tokenizer(p)), None)
        is_whole = (
            first and _has_processor(first) and _has_tokenizer(first) and self._templates([first])
        )
        kept = first if self.sees and not is_whole else None
        places = list(unique_everseen(filter(None, [tokenizer, kept, processor, *near])))
        return next(filter(_has_processor, places), None) if self.sees else None, places

    def _templates(self, places: list[Place]) -> list[File]:
        names = _TEMPLATE_FILES_OF_A_PROCESSOR if self.sees else _TEMPLATE_FILES
        files = (File(place, name) for place in places for name in names if name in place.files)
        found = []
        for file in files:
            if template := template_in(file):
                found.append(file)
                if not self.sees or "image" in template:  # no later one is needed
                    break
        return found

    def _unexplained(
        self, weights: Place, files: Sequence[str], adapter: Place | None
    ) -> list[File]:
        family, found = weights.settings(CONFIG).get("model_type"), []
        loaded = {weights: list(files)} if weights.commit is None else {}
        if adapter:
            if _is_one_folder(weights, adapter):
                loaded = {weights: [*files, *layout.adapter_files(adapter)]}
            else:
                loaded[adapter] = layout.adapter_files(adapter)
        # Without the argument `variant`, transformers would load these.
        usual = layout.model_files(weights, {}) if self.args.get("variant") else []
        for place, names in loaded.items():
            others = layout.unexplained(place, [*names, *usual], family, self._ignored)
            found += [File(place, name) for name in others]
        return found


def template_in(file: File) -> str | None:
    if not file.name.endswith(".json"):
        return file.path.read_text(encoding="utf-8")
    found = file.place.settings(file.name).get("chat_template")
    if isinstance(found, list):
        found = {entry["name"]: entry["template"] for entry in found}
    return found.get("default") if isinstance(found, dict) else found


def _is_one_folder(one: Place, other: Place) -> bool:
    is_here = one.commit is None and other.commit is None
    return Path(one.name).samefile(other.name) if is_here else one == other


def _above(place: Place) -> list[Place]:
    """A trainer may save the processor only once, above its checkpoints."""
    folder = Path(place.name).resolve()
    is_beside_steps = folder.name in _KEPT_STEPS and any(folder.parent.glob("checkpoint-*"))
    if place.commit or not (folder.name.startswith("checkpoint") or is_beside_steps):
        return []
    files = sorted(path.name for path in folder.parent.iterdir() if path.is_file())
    return [Place(str(folder.parent), tuple(files))]


def _has_tokenizer(place: Place) -> bool:
    return bool(place.matching(*layout.TOKENIZER_FILES))


def _has_processor(place: Place) -> bool:
    return bool(place.matching(*layout.PROCESSOR_FILES))
