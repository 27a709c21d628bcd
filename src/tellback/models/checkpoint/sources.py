"""Where a checkpoint's weights, adapter and processor are, for folders as a trainer saves them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tellback.utils.errors import InputError, RunError, first_few
from tellback.utils.files import digest
from tellback.utils.files.text import read_json
from tellback.utils.secrets import revealed

ADAPTER_CONFIG = "adapter_config.json"
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
_TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json", "tokenizer.model", "vocab.json")
_PROCESSOR_PATTERNS = ("*processor*", "*token*", "chat_template*", "vocab*", "merges*", "*.model")
_NAMED = ("pretrained", "peft", "delta", "tokenizer", "lora_local_path")
_SMALL_FILE = {
    **dict.fromkeys(("peft", "lora_local_path"), ADAPTER_CONFIG),
    **dict.fromkeys(("tokenizer", "processor"), "tokenizer_config.json"),
}


@dataclass(frozen=True)
class Sources:
    weights: str
    revision: str | None  # of the weights
    adapter: str | None
    processor: str | None  # or the tokenizer, where it does not lie with the weights
    revisions: dict[str, str]  # what each is now: a hub commit, or a digest of a folder


@dataclass(frozen=True)
class SourceFinder:
    args: Mapping[str, Any]
    flag: str
    sees: bool  # it needs a processor, and not only a tokenizer

    def sources(self) -> Sources:
        args, name = self.args, _expanded(self.args["pretrained"])
        if not any(
            self._folder(name).joinpath(file).exists() for file in ("config.json", ADAPTER_CONFIG)
        ) and any(Path(name).glob("checkpoint-*")):
            raise InputError(
                f"pretrained={name} holds checkpoints, and is not one itself. Name one of them, or "
                f"all with pretrained={name}/checkpoint-*."
            )
        revision = str(args["revision"]) if args.get("revision") else None
        revisions = {k: self._revision(k, str(args[k]), revision) for k in _NAMED if args.get(k)}
        adapter = args.get("peft") or args.get("lora_local_path")
        places = [name]
        if config := self._adapter_config(name, revision):
            if adapter:
                raise InputError(
                    f"pretrained={name} is itself an adapter. Write pretrained=BASE,peft=ADAPTER, "
                    "or leave out peft."
                )
            adapter, (name, revision) = name, self._base(name, config)
            revisions["base"] = self._revision("base", name, revision)
            places.append(name)
        processor = args.get("processor") or args.get("tokenizer") or self._with_processor(places)
        if (processor := _expanded(processor)) != name and processor != args.get("tokenizer"):
            revisions["processor"] = self._revision("processor", processor, None)
        elsewhere = None if processor == name else processor
        return Sources(
            name, revision, _expanded(adapter) if adapter else None, elsewhere, revisions
        )

    def _adapter_config(self, name: str, revision: str | None) -> Path | None:
        if (folder := self._folder(name)).exists():
            is_adapter = (folder / ADAPTER_CONFIG).is_file() and not _has_weights(folder)
            return folder / ADAPTER_CONFIG if is_adapter else None
        fetched = self._fetch("pretrained", name, revision)
        return fetched if fetched.name == ADAPTER_CONFIG else None

    def _base(self, adapter: str, config: Path) -> tuple[str, str | None]:
        settings = read_json(config)
        base = settings.get("base_model_name_or_path") if isinstance(settings, dict) else None
        try:
            self._revision("base", base or "?", base and settings.get("revision"))
        except InputError:
            raise InputError(
                f"{adapter} is an adapter whose base model, {base}, is neither a folder here nor "
                f"on the hub. Name the base in {self.flag}: pretrained=BASE,peft={adapter}."
            ) from None
        return _expanded(base), settings.get("revision")

    def _with_processor(self, places: list[str]) -> str:
        """The first place with a processor. A trainer may have saved it above its checkpoints."""
        above = [
            str(Path(p).absolute().parent) for p in places if Path(p).name.startswith("checkpoint")
        ]
        files = _PROCESSOR_FILES if self.sees else _TOKENIZER_FILES
        for place in [*places, *above]:
            folder = self._folder(place)
            if not folder.exists():  # on the hub, where an adapter seldom has one
                if place == places[-1]:
                    return place
            elif self.args.get("gguf_file") or any((folder / name).exists() for name in files):
                return place
        if not self._folder(places[-1]).joinpath("config.json").exists():
            return places[-1]  # it is no model at all, which a later check says
        raise InputError(
            f"{places[-1]} was saved without its {'processor' if self.sees else 'tokenizer'}. Add "
            f"processor=NAME to {self.flag}, naming the model that it was trained from."
        )

    def _folder(self, name: str) -> Path:
        return Path(name).expanduser() / str(self.args.get("subfolder", ""))

    def _revision(self, key: str, name: str, revision: str | None) -> str:
        if Path(name).expanduser().exists():
            return _files_revision(
                self._folder(name), _PROCESSOR_PATTERNS if key == "processor" else ["*"]
            )
        parts = self._fetch(key, name, revision).parts
        return parts[len(parts) - parts[::-1].index("snapshots")]

    def _fetch(self, key: str, name: str, revision: str | None, file: str | None = None) -> Path:
        from huggingface_hub import errors, hf_hub_download

        try:
            return Path(
                hf_hub_download(
                    name,
                    file or self.args.get("gguf_file") or _SMALL_FILE.get(key, "config.json"),
                    subfolder=self.args.get("subfolder") or None,
                    revision=revision or "main",
                    token=revealed(self.args.get("token")),
                    cache_dir=self.args.get("cache_dir"),
                )
            )
        except Exception as error:  # the hub client's errors share no base class
            if key == "pretrained" and not file and isinstance(error, errors.EntryNotFoundError):
                return self._fetch(key, name, revision, ADAPTER_CONFIG)
            causes = (error, error.__cause__)
            refused = any(isinstance(e, errors.HfHubHTTPError | ValueError) for e in causes)
            parent = Path(name).expanduser().parent
            beside = sorted(p for p in parent.glob("*") if p.is_dir()) if parent.name else []
            raise (InputError if refused or beside else RunError)(
                f"{key}={name} in {self.flag} is not a folder here, and the hub did not give "
                f"it ({type(error).__name__}). Check the name, the revision and your access."
                + (f" These folders exist: {first_few(beside)}." if beside else "")
            ) from None


def _expanded(name: object) -> str:
    return str(Path(str(name)).expanduser()) if str(name).startswith("~") else str(name)


def _has_weights(folder: Path) -> bool:
    return any(
        next(folder.glob(pattern), None) for pattern in ("model*.safetensors", "pytorch_model*.bin")
    )


def _files_revision(path: Path, patterns: Sequence[str]) -> str:
    """Hashing tens of gigabytes would take minutes, so weights count by size, time and start."""
    found = {file for pattern in patterns for file in path.glob(pattern) if file.is_file()}
    described = []
    for file in [path] if path.is_file() else sorted(found):
        with file.open("rb") as stream:
            start = stream.read(1 << 16).hex()
        described.append([file.name, file.stat().st_size, file.stat().st_mtime_ns, start])
    return digest(described)
