"""What the claims tasks' YAML files name."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

from tellback.captions import media_sets, report
from tellback.results import kinds
from tellback.results.notes import NoteKind
from tellback.results.scored import Replies, Scored
from tellback.tasks.benchmark import Benchmark, ItemView, TaskChoice
from tellback.tasks.claims import data
from tellback.tasks.claims.audit import reader_tests
from tellback.tasks.claims.data import ClaimsOptions
from tellback.tasks.claims.reading import (
    CONTRADICTED,
    DENIED,
    SUPPORTED,
    UNMENTIONED,
    claims_in,
    only_denies,
)
from tellback.tasks.documents import Doc, Documents, Sample
from tellback.tasks.metrics import AMOUNT, SHARE, Metric, Outcome, per_every_group, share
from tellback.utils.errors import InputError, excerpt, first_few
from tellback.utils.files import digest
from tellback.utils.records import DataFile, Row
from tellback.utils.records.keyed_texts import read_texts
from tellback.utils.render.tables import Table
from tellback.utils.stats import RATIO

_GIVEN, _MADE, _CHECKED = "claims", "claims_made", "claims_checked"
_NO_CLAIMS = NoteKind(
    "no_claims", "The set has no column 'claim', so only the captions' own claims are checked."
)
_WITHOUT_CLAIMS = NoteKind(
    "without_claims", "The set gives no claim for {count} of its {total} items[: {ids}]."
)


def choose_tasks(choice: TaskChoice) -> list[str]:
    """Every task that the set allows. A checker takes the place of the references."""
    tasks = list(choice.named)
    if not tasks:
        loaded = data.load(choice.options)
        can_check = choice.has_checker or bool(loaded.media.references)
        tasks = [_GIVEN] * bool(loaded.claims or not can_check) + [_MADE] * can_check
    if choice.has_checker and _CHECKED not in tasks:
        return [_CHECKED if task == _MADE else task for task in tasks]
    return tasks


def caption_documents(options: ClaimsOptions, inputs: bool) -> Documents:
    return data.load(options).media.caption_documents(options, inputs)


def claim_documents(options: ClaimsOptions, inputs: bool) -> Documents:
    if not (loaded := data.load(options)).claims:
        otherwise = (
            " To check only the captions' own claims, add the column 'reference', or "
            "--checker_args."
        )
        raise InputError(
            f"{options.data}: has no 'claim' (found: {first_few(loaded.columns, 8)}). Add that "
            f"column.{'' if loaded.media.references else otherwise}"
        )
    media, docs = loaded.media, []
    items = {name: media.document(name) for name in media.items}
    for claim in loaded.claims:
        doc = data.claim_document(items[claim.item], claim.index, claim.text, claim.category)
        # An audit takes it for a true caption. It stands once for each item.
        docs.append(
            doc | {"reference": "" if claim.index else media.references.get(claim.item, "")}
        )
    having = {claim.item for claim in loaded.claims}
    bare = [name for name in items if name not in having]
    return media.documents(docs, [_WITHOUT_CLAIMS(bare, total=len(items))] if bare else [])


def list_documents(options: ClaimsOptions, inputs: bool) -> Documents:
    loaded = data.load(options)
    notes = [] if loaded.claims else [_NO_CLAIMS()]
    return loaded.media.documents(map(loaded.media.document, loaded.media.items), notes)


def reference_documents(options: ClaimsOptions, inputs: bool) -> Documents:
    media = data.load(options).media
    if not media.references:
        raise InputError(
            f"{options.data}: has no 'reference' to check a caption's own claims against. Add that "
            "column, or have a second vision model check them with --checker_args."
        )
    lacking = [name for name in media.items if name not in media.references]
    notes = [kinds.SUBSET(lacking, total=len(media.items), what="reference")] if lacking else []
    docs = (media.document(name) | {"target": text} for name, text in media.references.items())
    return media.documents(docs, notes)


def media_documents(options: ClaimsOptions, inputs: bool) -> Documents:
    media = data.load(options).media
    shown = {name: {"inputs": own} for name, own in media.shown(options).items()} if inputs else {}
    return media.documents(media.document(name) | shown.get(name, {}) for name in media.items)


def made_documents(doc: Doc, earlier: Sequence[Sample]) -> list[Doc]:
    """An id follows from its claim's text, so in two runs it never names two different claims."""
    is_empty = not doc["inputs"].get("caption", "given").strip()
    claims = [] if is_empty else claims_in(earlier[0].reply)
    return [
        {"id": f"{doc['id']}/{digest(claim)[:10]}", "question": claim, "among": len(claims)}
        for claim in claims
    ]


def row_documents(row: Row) -> Mapping[str, list[Doc]]:
    item: Doc = {"id": "caption", "groups": {}}
    listed = enumerate(data.claims_of(row))
    docs = {_GIVEN: [data.claim_document(item, index, *claim) for index, claim in listed]}
    if reference := row.text("reference", "").strip():
        docs[_MADE] = [item | {"id": "caption/0", "target": reference}]
    return docs


def outcome(doc: Doc, verdicts: Sequence[str | None]) -> Outcome:
    """No verdict is filled in for a reply that cannot be read. Its claim is left out, except that
    a denial says enough for the coverage."""
    is_denied = verdicts[0] == DENIED
    picked = None if is_denied else verdicts[0]
    supported, mentioned = int(picked == SUPPORTED), int(picked != UNMENTIONED)
    values = {
        "coverage": supported,
        "factuality": supported if mentioned else None,
        "mentioned": mentioned,
        "f1": (2 * supported, 1 + mentioned),  # the harmonic mean of coverage and factuality
    }
    known = values if picked else {"coverage": 0} if is_denied else {}
    return (dict.fromkeys(values) | known) | {
        "partly_read": int(is_denied),
        "cannot": int(picked == UNMENTIONED),
        "unparsed": int(picked is None),
        "picked": picked,
    }


def metrics(docs: Sequence[Doc]) -> list[Metric]:
    overall = [
        *map(share, ("coverage", "factuality", "mentioned")),
        Metric("f1", RATIO, bounds=SHARE),
    ]
    return [*overall, share("unparsed", higher_is_better=False), *per_every_group(overall, docs)]


def made_outcome(doc: Doc, verdicts: Sequence[str | None]) -> Outcome:
    picked = verdicts[0]
    return {
        "invented": int(picked == CONTRADICTED) if picked else None,
        "unverified": int(picked == UNMENTIONED) if picked else None,
        "claims": (1, 1 / doc["among"]),  # the second parts add up to 1 for each caption
        "unparsed": int(picked is None),
        "picked": picked,
    }


def made_metrics(docs: Sequence[Doc]) -> list[Metric]:
    invented, unverified, unparsed = (
        share(name, higher_is_better=False) for name in ("invented", "unverified", "unparsed")
    )
    count = Metric("claims", RATIO, higher_is_better=None, bounds=AMOUNT)
    return [invented, unverified, count, unparsed, *per_every_group([invented], docs)]


def tables(scored: Scored) -> list[Table]:
    shown = [name for name, metric in scored.metrics.items() if not metric.only]
    return [scored.group_table(group, shown[:-1]) for group in media_sets.named_groups(scored)]


def read_verdicts(path: Path, docs: Documents) -> Replies:
    ids = [doc["id"] for doc in docs]
    texts = read_texts(DataFile(path), "verdict", "response", "model_response", ids=ids)
    # Leaving out just the verdicts against a caption would raise its factuality.
    if denied := [name for name, text in texts.items() if only_denies(text)]:
        raise InputError(
            f"{path}: {len(denied)} verdict(s), such as {excerpt(texts[denied[0]])}, could mean "
            f"either that the caption says otherwise or that it does not say: {first_few(denied)}. "
            f"Write each verdict as {SUPPORTED}, {CONTRADICTED} or {UNMENTIONED}."
        )
    return {name: [text] for name, text in texts.items()}


BENCHMARK = Benchmark(
    name="claims",
    tasks=[_GIVEN, _MADE, _CHECKED],
    choose_tasks=choose_tasks,
    tables=tables,
    reader_tests=reader_tests,
    remarks=media_sets.remarks,
    read_native=read_verdicts,
    export=None,  # it has no leaderboard
    figures=partial(report.figures, verdicts=(SUPPORTED, UNMENTIONED, CONTRADICTED, "unparsed")),
    domains=["category"],
    items=ItemView(
        truth=lambda doc: doc["target"] if "among" in doc else "",
        spell=lambda _: "",  # the verdict is the reading
        verdict=lambda outcome: outcome["picked"] or "unparsed",
    ),
    must_match=media_sets.MUST_MATCH,
    row_documents=row_documents,
    row_columns=("claims", "reference"),
    recognises=data.has_claims,
    set_name=media_sets.set_name,
)
