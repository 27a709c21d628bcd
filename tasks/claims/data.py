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
from tellback.utils.records import Row, index_by_id, read_rows
from tellback.utils.records.columns import Columns, Required

_CHECKLIST, _REFERENCES, _EVENTS = "checklist.jsonl", "gt_caption.jsonl", "DREAM-1k.jsonl"
CAPEVAL = PublicSet(
    name="capeval",
    title="CAPEval",
    repository="LiuzhipengUCAS/CAPEval",
    licence="Apache-2.0",
    images="image/*",
    github="liuzhipenggg/CAPEval/40a92dd0fc5d9513e3772c0005ab1e7435b7992a/data",
    blob_ids={
        _CHECKLIST: "5074327868bf5972cbfc9e66be8c185d753d52d2",
        _REFERENCES: "65e5af7f750d597a54d5398e7c1d297827962fe4",
    },
)
DREAM = PublicSet(
    name="dream1k",
    title="DREAM-1K",
    repository="omni-research/DREAM-1K",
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
_FALSE_ANSWERS = ("no", "false", "0", "contradicted")


class ClaimsOptions(MediaOptions):
    claim_column: str | None = None
    public_sets = (CAPEVAL, DREAM)
    no_data_message = (
        "The benchmark claims needs a set. Give the option `data` (--data): one of {names}, or "
        "your own file with the columns image (or video) and claim."
    )

    @classmethod
    def find_data_files(cls, folder: Path) -> list[Path]:
        """Returns a folder's file of claims, or else its general question file."""
        usual = [f"claims.{suffix}" for suffix in ("jsonl", "json", "csv", "tsv", "xlsx")]
        copies = [_CHECKLIST, f"data/{_CHECKLIST}", _EVENTS, f"data/annotations/{_EVENTS}"]
        paths = [path for name in [*usual, *copies] if (path := folder / name).is_file()]
        return paths[:1] or super().find_data_files(folder)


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


def load_claim_set(options: ClaimsOptions) -> ClaimSet:
    """Returns the set's true claims and their media, which are read only once."""
    return options.load_once("claims", lambda: _read_claim_set(options))


def has_claims(data: str) -> bool:
    """Returns whether `data` names a public set of claims, or a file with a column of claims."""
    if ClaimsOptions.match_public_set(data):
        return True
    files = [file for file in ClaimsOptions.list_local_files(user_path(data)) if file.is_file()]
    try:
        columns = next(read_rows(files[0], _HEADER)).fields.keys() if files else set()
    except InputError:
        return False
    return bool(columns & {"claim", "claims", "instance_checklist", "extra_info"})


def _read_claim_set(options: ClaimsOptions) -> ClaimSet:
    """Reads the true claims about each image or clip, from CAPEval, DREAM-1K or own data."""
    files = options.fetch_data_files()
    rows, media = peekable(read_rows(files[0], _HEADER, options=options)), MediaSet()
    columns = rows.peek().columns
    converted: Iterator[Row] = rows
    if {"img_path", "instance_checklist"} <= {*columns.names}:
        references = files[1] if len(files) > 1 else files[0].with_name(_REFERENCES)
        media.public, converted = CAPEVAL, _convert_capeval_rows(rows, references)
        media.image_folder = next(files[0].parent.glob("image"), None)
    elif {"messages", "extra_info"} <= {*columns.names}:
        media.public, converted = DREAM, map(_convert_dream_row, rows)
    claims = []
    for item, row_id, row in media.add_rows(converted, "claims", options):
        for text, category in read_claims(row):
            claims.append(Claim(item.id, item.allocate_question_id(row_id), text, category))
            media.domains.setdefault(item.id, category)
    return ClaimSet(media, claims, columns)


def _build_claim_row(row: Row, number: int, entry: object) -> Row:
    """Returns one entry of a row's list of claims, which is a text or an object, as a row."""
    where = f"{row.where}, claim {number}"
    if isinstance(entry, str):
        return Row(where, {"claim": entry})
    return Row(where, entry, options=row.options)


def read_claims(row: Row) -> Iterator[tuple[str, str]]:
    """Yields the text and the category of a row's one claim, or of each claim in its list."""
    row.columns.check_spelling("reference")
    row.columns.check_spelling("claim", "claims")
    entries = [
        _build_claim_row(row, number, entry) for number, entry in enumerate(row.entries("claims"))
    ]
    # A row with a blank claim may give only its item's reference.
    has_claim = "claim" in row.fields and (row.label("claim", "") or not row.has("reference"))
    if has_claim and not entries:
        entries = [row]
    for entry in entries:
        if str(answer := entry.fields.get("answer")).strip().lower() in _FALSE_ANSWERS:
            raise entry.error(
                f"its answer is {excerpt(answer)}, but every claim must be true. Leave it out, or "
                "ask it with the benchmark answers."
            )
        category = entry.label("category", "") or row.label("category", "")
        yield entry.require_text("claim").strip(), category or "none"


def build_claim_document(item: Doc, name: str, text: str, category: str) -> Doc:
    """Builds the document that asks whether an item's caption supports one true claim."""
    doc = item | {
        "id": name,
        "groups": {"category": category, **item["groups"]},
        "question": text,
        "target": SUPPORTED,
    }
    return doc | {"is_question": True} if text.endswith(_QUESTION_MARKS) else doc


def _convert_capeval_rows(rows: Iterator[Row], references: Path) -> Iterator[Row]:
    """Converts CAPEval's checklists to rows with an image, claims and a reference caption."""
    captions = index_by_id(read_rows(references, ["id"])) if references.is_file() else {}
    for row in rows:
        name, image = row.label("id"), row.label("img_path")
        claims = [
            {"claim": Row(row.where, entry).text("question"), "category": kind}
            for column in row.fields
            if (kind := column.removesuffix("_checklist")) != column
            for entry in row.entries(column)
        ]
        reference = captions[name].text("gt_caption") if name in captions else ""
        fields = {"id": name, "image": image, "claims": claims, "reference": reference}
        domain = _CAPEVAL_DOMAINS.get(name[:2], "other")
        yield Row(row.where, fields | {"domain": domain, "describe": _CAPEVAL_PROMPT})


def _convert_dream_row(row: Row) -> Row:
    """Converts a DREAM-1K row to one with a video, its events as claims, and a reference."""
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
