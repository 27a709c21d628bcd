"""Sets of claims: the user's own, and the files of CAPEval and DREAM-1K as they come."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from more_itertools import peekable

from tellback.captions.media_sets import MediaOptions, MediaSet
from tellback.captions.public_sets import PublicSet
from tellback.tasks.claims.reading import SUPPORTED
from tellback.tasks.documents import Doc
from tellback.tasks.options import user_path
from tellback.utils.errors import InputError, excerpt
from tellback.utils.records import Row, by_id, read_rows
from tellback.utils.records.columns import Columns, Required

_CHECKLIST, _REFERENCES, _EVENTS = "checklist.jsonl", "gt_caption.jsonl", "DREAM-1k.jsonl"
CAPEVAL = PublicSet(
    *("capeval", "CAPEval", "LiuzhipengUCAS/CAPEval", "Apache-2.0"),
    images="image/*",
    github="liuzhipenggg/CAPEval/40a92dd0fc5d9513e3772c0005ab1e7435b7992a/data",
    blob_ids={
        _CHECKLIST: "5074327868bf5972cbfc9e66be8c185d753d52d2",
        _REFERENCES: "65e5af7f750d597a54d5398e7c1d297827962fe4",
    },
)
DREAM = PublicSet(
    *("dream1k", "DREAM-1K", "omni-research/DREAM-1K"),
    licence="Apache-2.0; for the clips, accept its terms on the hub and run `hf auth login`",
    github="bytedance/tarsier/63de87a760c2aec6b31470a08046969a13787126/data/annotations",
    blob_ids={_EVENTS: "fe0b83800f38e2b22a1451919fd1ed9eb4b8d1a3"},
)
_CAPEVAL_PROMPT = "Analyze the image in a comprehensive and detailed manner."  # its authors'
_CAPEVAL_DOMAINS = {
    "SO": "Scene & Object",
    "PA": "People & Activity",
    "TI": "Text & Interface",
    "DK": "Design & Knowledge",
}
_HEADER: Required = [("claim", "claims", "reference", "image", "images", "video")]
_QUESTION_MARKS = ("?", "\N{FULLWIDTH QUESTION MARK}", "\N{ARABIC QUESTION MARK}")
_FALSE = ("no", "false", "0", "contradicted")


class ClaimsOptions(MediaOptions):
    public_sets = (CAPEVAL, DREAM)
    needs = (
        "The benchmark claims needs a set. Give the option `data` (--data): one of {names}, or "
        "your own file with the columns image (or video) and claim."
    )

    @classmethod
    def files_in(cls, folder: Path) -> list[Path]:
        own = [f"claims.{suffix}" for suffix in ("jsonl", "json", "csv", "tsv", "xlsx")]
        copies = [_CHECKLIST, f"data/{_CHECKLIST}", _EVENTS, f"data/annotations/{_EVENTS}"]
        found = [path for name in [*own, *copies] if (path := folder / name).is_file()]
        return found[:1] or super().files_in(folder)


@dataclass(frozen=True)
class Claim:
    item: str  # the id of the image or clip
    id: str
    text: str
    category: str


@dataclass(frozen=True)
class ClaimSet:
    media: MediaSet
    claims: list[Claim]
    columns: Columns  # of its first row, for messages


def load(options: ClaimsOptions) -> ClaimSet:
    return options.once("claims", lambda: _read(options))


def has_claims(data: str) -> bool:
    if ClaimsOptions.to_fetch(data):
        return True
    files = [file for file in ClaimsOptions.local_files(user_path(data)) if file.is_file()]
    try:
        columns = next(read_rows(files[0], _HEADER)).fields.keys() if files else set()
    except InputError:
        return False
    return bool(columns & {"claim", "claims", "instance_checklist", "extra_info"})


def _read(options: ClaimsOptions) -> ClaimSet:
    files = options.files()
    rows, media = peekable(read_rows(files[0], _HEADER, options=options)), MediaSet()
    columns = rows.peek().columns
    ours: Iterator[Row] = rows
    if {"img_path", "instance_checklist"} <= {*columns.names}:
        media.public, ours = (
            CAPEVAL,
            _of_capeval(rows, [*files, files[0].with_name(_REFERENCES)][1]),
        )
        media.images_below = next(files[0].parent.glob("image"), None)
    elif {"messages", "extra_info"} <= {*columns.names}:
        media.public, ours = DREAM, map(_of_dream, rows)
    claims = []
    for item, row_id, row in media.read(ours, "claims", options):
        for text, category in claims_of(row):
            claims.append(Claim(item.id, item.name_next_question(row_id), text, category))
            media.domains.setdefault(item.id, category)
    return ClaimSet(media, claims, columns)


def claims_of(row: Row) -> Iterator[tuple[str, str]]:
    """The text and the category of a row's one claim, or of each in its list."""
    row.columns.check_spelling("reference")
    row.columns.check_spelling("claim", "claims")
    listed = [
        Row(f"{row.where}, claim {number}", {"claim": entry} if isinstance(entry, str) else entry)
        for number, entry in enumerate(row.entries("claims"))
    ]
    # A row may give only its item's reference.
    is_one = "claim" in row.fields and (row.label("claim", "") or not row.has("reference"))
    for entry in listed or [row] * bool(is_one):
        if str(answer := entry.fields.get("answer")).strip().lower() in _FALSE:
            raise entry.error(
                f"its answer is {excerpt(answer)}, but every claim must be true. Leave it out, or "
                "ask it with the benchmark answers."
            )
        category = entry.label("category", "") or row.label("category", "")
        yield entry.filled_text("claim").strip(), category or "none"


def claim_document(item: Doc, name: str, text: str, category: str) -> Doc:
    doc = item | {
        "id": name,
        "groups": {"category": category, **item["groups"]},
        "question": text,
        "target": SUPPORTED,
    }
    return doc | {"is_question": True} if text.endswith(_QUESTION_MARKS) else doc


def _of_capeval(rows: Iterator[Row], references: Path) -> Iterator[Row]:
    described = by_id(read_rows(references, ["id"])) if references.is_file() else {}
    for row in rows:
        name, image = row.label("id"), row.label("img_path")
        claims = [
            {"claim": Row(row.where, entry).text("question"), "category": kind}
            for column in row.fields
            if (kind := column.removesuffix("_checklist")) != column
            for entry in row.entries(column)
        ]
        reference = described[name].text("gt_caption") if name in described else ""
        fields = {"id": name, "image": image, "claims": claims, "reference": reference}
        domain = _CAPEVAL_DOMAINS.get(name[:2], "other")
        yield Row(row.where, fields | {"domain": domain, "describe": _CAPEVAL_PROMPT})


def _of_dream(row: Row) -> Row:
    turns = [Row(row.where, turn) for turn in row.entries("messages")]
    parts = [Row(row.where, part) for turn in turns for part in turn.entries("content")]
    if not (references := [part.text("reference") for part in parts if part.has("reference")]):
        raise row.columns.build_error("reference", problem="its messages have no reference")
    fields = {
        **dict.fromkeys(("id", "video"), row.label("idx")),
        "claims": Row(row.where, row.value("extra_info")).texts("events"),
        "category": row.label("dataset", "").removeprefix("DREAM/"),
        "reference": references[0],
    }
    return Row(row.where, fields)
