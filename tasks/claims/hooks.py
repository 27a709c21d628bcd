"""What the claims tasks' YAML files name."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

from tellback.captions import media_sets, report
from tellback.results import kinds
from tellback.results.notes import Note, NoteKind
from tellback.results.scored import Replies, Scored
from tellback.tasks.benchmark import Benchmark, ItemView, TaskChoice
from tellback.tasks.claims import data
from tellback.tasks.claims.data import ClaimsOptions
from tellback.tasks.claims.reader_tests import list_audit_tests
from tellback.tasks.claims.reading import (
    CONTRADICTED,
    DENIED,
    SUPPORTED,
    UNMENTIONED,
    claims_in,
    only_denies,
    read_truth_value,
)
from tellback.tasks.documents import Doc, Documents, Sample, caption_id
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
_NO_CLAIM = "no claim"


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
        advice = "Add that column."
        if not loaded.media.references:
            advice += (
                " To check only the captions' own claims, add the column 'reference', or "
                "--checker_args."
            )
        raise loaded.columns.build_error("claim", problem="has no 'claim'", advice=advice)
    media, docs, references = loaded.media, [], dict(loaded.media.references)
    for claim in loaded.claims:
        item = media.document(claim.item, claim.id)
        doc = data.claim_document(item, claim.id, claim.text, claim.category)
        # An audit takes it for a true caption. It stands once for each item.
        docs.append(doc | {"reference": references.pop(claim.item, "")})
    having = {claim.item for claim in loaded.claims}
    bare = [name for name in media.items if name not in having]
    return media.documents(docs, [_WITHOUT_CLAIMS(bare, total=len(media.items))] if bare else [])


def list_documents(options: ClaimsOptions, inputs: bool) -> Documents:
    loaded = data.load(options)
    notes = [] if loaded.claims else [_NO_CLAIMS()]
    return loaded.media.documents(map(loaded.media.document, loaded.media.items), notes)


def reference_documents(options: ClaimsOptions, inputs: bool) -> Documents:
    loaded = data.load(options)
    if not (media := loaded.media).references:
        raise loaded.columns.build_error(
            "reference",
            problem="has no 'reference' to check a caption's own claims against",
            advice="Add that column, or have a second vision model check them with --checker_args.",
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
    """Makes a document for each claim of each of the image's captions, which is usually one."""
    docs = []
    for listed in earlier:
        inputs = listed.doc.get("inputs", {})
        claims = claims_in(listed.reply) if inputs.get("caption", "given").strip() else []
        shared: Doc = {"among": len(claims)}
        if len(earlier) > 1:
            shared |= {"captions": len(earlier), "inputs": inputs}
        # An id follows from its claim's text, so in two runs it never names two different claims.
        named = {digest(claim)[:10]: claim for claim in claims}
        # A caption without a claim still gets a document, so that its image counts.
        for name, claim in (named or {"none": ""}).items():
            docs.append(shared | {"id": f"{listed.doc['id']}/{name}", "question": claim})
    return docs


def known_verdict(doc: Doc) -> str | None:
    """Nobody has to be asked about a caption that makes no claim."""
    return None if doc.get("among", 1) else _NO_CLAIM


def row_documents(row: Row) -> Mapping[str, list[Doc]]:
    item: Doc = {"id": "caption", "groups": {}}
    listed = enumerate(data.claims_of(row))
    docs = {_GIVEN: [data.claim_document(item, f"caption/{at}", *claim) for at, claim in listed]}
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
    """A claim counts against the precision unless it is supported, even if its verdict cannot be
    read. Each image's weights add up to 1, however many claims its caption makes."""
    count, picked = doc["among"], verdicts[0]
    weight = 1 / (max(count, 1) * doc.get("captions", 1))
    is_unparsed = count > 0 and picked is None
    return {
        "precision": (weight if picked == SUPPORTED else 0, weight),
        "invented": int(picked == CONTRADICTED) if picked else None,
        "unverified": int(picked == UNMENTIONED) if picked else None,
        "claims": (1, 1 / count) if count else None,
        "partly_read": int(is_unparsed),
        "unparsed": int(is_unparsed),
        "picked": picked if count else _NO_CLAIM,
    }


def made_metrics(docs: Sequence[Doc]) -> list[Metric]:
    precision = Metric("precision", RATIO, bounds=SHARE)
    invented, unverified, unparsed = (
        share(name, higher_is_better=False) for name in ("invented", "unverified", "unparsed")
    )
    count = Metric("claims", RATIO, higher_is_better=None, bounds=AMOUNT)
    by_group = per_every_group([precision, invented], docs)
    return [precision, invented, unverified, count, unparsed, *by_group]


def columns(scored: Scored) -> list[str]:
    return [name for name in ("invented", "unverified") if name in scored.metrics]


def remarks(scored: Scored) -> list[Note]:
    notes = media_sets.remarks(scored)
    if silent := [caption_id(doc) for doc in scored.docs if doc.get("among") == 0]:
        notes.append(kinds.SILENT_CAPTIONS(silent, total=len(set(map(caption_id, scored.docs)))))
    return notes


def tables(scored: Scored) -> list[Table]:
    shown = [name for name, metric in scored.metrics.items() if not metric.only]
    return [scored.group_table(group, shown[:-1]) for group in media_sets.named_groups(scored)]


def read_verdicts(path: Path, docs: Documents) -> Replies:
    columns = ("verdict", "response", "model_response")
    texts = read_texts(DataFile(path), *columns, contents=docs.list_contents())
    # Without "unknown" beside it, "false" could also stand for a claim that goes unmentioned.
    has_unknown = any(read_truth_value(text) == UNMENTIONED for text in texts.values())
    questions = {doc["id"] for doc in docs if doc.get("is_question")}
    for name, text in texts.items():
        if has_unknown or name in questions:
            texts[name] = read_truth_value(text) or text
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
    reader_tests=list_audit_tests,
    columns=columns,
    remarks=remarks,
    read_native=read_verdicts,
    export=None,  # it has no leaderboard
    figures=partial(
        report.figures, verdicts=(SUPPORTED, UNMENTIONED, CONTRADICTED, "unparsed", _NO_CLAIM)
    ),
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
