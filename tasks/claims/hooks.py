"""The functions that the YAML files of `claims` name, and its `Benchmark`."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from tellback.captions import media_sets, report
from tellback.results import kinds
from tellback.results.notes import Note, NoteKind
from tellback.results.scored import Replies, Scored
from tellback.tasks.benchmark import Benchmark, ItemView, Section, TaskChoice
from tellback.tasks.claims import data
from tellback.tasks.claims.data import ClaimsOptions
from tellback.tasks.claims.reader_tests import list_audit_tests
from tellback.tasks.claims.reading import (
    CONTRADICTED,
    DENIED,
    SUPPORTED,
    UNMENTIONED,
    is_bare_denial,
    parse_claims,
    read_truth_value,
)
from tellback.tasks.documents import Doc, Documents, Sample, get_caption_id
from tellback.tasks.metrics import AMOUNT, SHARE, Metric, Outcome, per_every_group, share
from tellback.utils.errors import InputError, excerpt, join_few
from tellback.utils.files import digest
from tellback.utils.plots import Plot
from tellback.utils.records import DataFile, Row
from tellback.utils.records.keyed_texts import read_texts
from tellback.utils.render.tables import Table
from tellback.utils.stats import RATIO

_COVERAGE_TASK, _REFERENCE_TASK, _CHECKER_TASK = "claims", "claims_made", "claims_checked"
_NO_CLAIMS = NoteKind(
    "no_claims", "The set has no column 'claim', so only the captions' own claims are checked."
)
_WITHOUT_CLAIMS = NoteKind(
    "without_claims", "The set gives no claim for {count} of its {total} items[: {ids}]."
)
_NO_CLAIM = "no claim"
_OWN_CLAIM_VERDICTS = {CONTRADICTED: "invented", UNMENTIONED: "unverified"}


def choose_tasks(choice: TaskChoice) -> list[str]:
    """Returns the named tasks, or else all that the set allows. A checker replaces references."""
    tasks = list(choice.named)
    if not tasks:
        loaded = data.load_claim_set(choice.options)
        can_check = choice.has_checker or bool(loaded.media.references)
        if loaded.claims or not can_check:
            tasks.append(_COVERAGE_TASK)
        if can_check:
            tasks.append(_REFERENCE_TASK)
    if choice.has_checker and _CHECKER_TASK not in tasks:
        return [_CHECKER_TASK if task == _REFERENCE_TASK else task for task in tasks]
    return tasks


def build_caption_documents(options: ClaimsOptions, inputs: bool) -> Documents:
    """Builds a document for each image or clip to caption."""
    return data.load_claim_set(options).media.build_caption_documents(options, inputs)


def build_claim_documents(options: ClaimsOptions, inputs: bool) -> Documents:
    """Builds a document for each of the set's true claims, and raises if there are none."""
    if not (loaded := data.load_claim_set(options)).claims:
        advice = "Add that column."
        if not loaded.media.references:
            advice += (
                " To check only the captions' own claims, add the column 'reference', or "
                "--checker_args."
            )
        raise loaded.columns.build_error("claim", problem="has no 'claim'", advice=advice)
    media, docs, references = loaded.media, [], dict(loaded.media.references)
    for claim in loaded.claims:
        item = media.start_document(claim.item, claim.id)
        doc = data.build_claim_document(item, claim.id, claim.text, claim.category)
        # An audit takes it for a true caption. It stands once for each item.
        docs.append(doc | {"reference": references.pop(claim.item, "")})
    with_claims = {claim.item for claim in loaded.claims}
    without_claims = [name for name in media.items if name not in with_claims]
    notes = [_WITHOUT_CLAIMS(without_claims, total=len(media.items))] if without_claims else []
    return media.wrap_documents(docs, notes)


def build_listing_documents(options: ClaimsOptions, inputs: bool) -> Documents:
    """Builds a document for each item, for the stage that lists its caption's claims."""
    loaded = data.load_claim_set(options)
    notes = [] if loaded.claims else [_NO_CLAIMS()]
    return loaded.media.wrap_documents(map(loaded.media.start_document, loaded.media.items), notes)


def build_reference_documents(options: ClaimsOptions, inputs: bool) -> Documents:
    """Builds a document for each item with a reference caption, which is its target."""
    loaded = data.load_claim_set(options)
    if not (media := loaded.media).references:
        raise loaded.columns.build_error(
            "reference",
            problem="has no 'reference' to check a caption's own claims against",
            advice="Add that column, or have a second vision model check them with --checker_args.",
        )
    missing = [name for name in media.items if name not in media.references]
    notes = [kinds.SUBSET(missing, total=len(media.items), what="reference")] if missing else []
    docs = (
        media.start_document(name) | {"target": text} for name, text in media.references.items()
    )
    return media.wrap_documents(docs, notes)


def build_checker_documents(options: ClaimsOptions, inputs: bool) -> Documents:
    """Builds a document for each item, with the image or clip that the checker is shown."""
    media = data.load_claim_set(options).media
    docs = {name: media.start_document(name) for name in media.items}
    if inputs:
        for name, media_inputs in media.build_media_inputs(options).items():
            docs[name]["inputs"] = media_inputs
    return media.wrap_documents(docs.values())


def build_listed_claim_documents(doc: Doc, earlier: Sequence[Sample]) -> list[Doc]:
    """Builds a document for each claim that the reader listed for the item's caption(s)."""
    docs = []
    for sample in earlier:
        inputs = sample.doc.get("inputs", {})
        claims = parse_claims(sample.reply) if inputs.get("caption", "given").strip() else []
        shared: Doc = {"among": len(claims)}
        if len(earlier) > 1:
            shared |= {"captions": len(earlier), "inputs": inputs}
        # An id follows from its claim's text, so in two runs it never names two different claims.
        by_digest = {digest(claim)[:10]: claim for claim in claims}
        # A caption without a claim still gets a document, so that its image counts.
        for name, claim in (by_digest or {"none": ""}).items():
            docs.append(shared | {"id": f"{sample.doc['id']}/{name}", "question": claim})
    return docs


def get_verdict_without_reader(doc: Doc) -> str | None:
    """Returns "no claim" for a caption that makes none, and None if a model must be asked."""
    return None if doc.get("among", 1) else _NO_CLAIM


def build_row_documents(row: Row) -> Mapping[str, list[Doc]]:
    """Builds the documents, by task, for the one caption that a `CaptionScorer` scores."""
    item: Doc = {"id": "caption", "groups": {}}
    claims = enumerate(data.read_claims(row))
    coverage = [data.build_claim_document(item, f"caption/{at}", *claim) for at, claim in claims]
    docs = {_COVERAGE_TASK: coverage}
    if reference := row.text("reference", "").strip():
        docs[_REFERENCE_TASK] = [item | {"id": "caption/0", "target": reference}]
    return docs


def score_given_claim(doc: Doc, verdicts: Sequence[str | None]) -> Outcome:
    """Scores the verdict on one of the set's claims. An unparsed verdict is left out of every
    metric, except that a bare denial counts against the coverage."""
    is_denied = verdicts[0] == DENIED
    picked = None if is_denied else verdicts[0]
    supported, mentioned = int(picked == SUPPORTED), int(picked != UNMENTIONED)
    values = {
        "coverage": supported,
        "factuality": supported if mentioned else None,
        "mentioned": mentioned,
        "f1": (2 * supported, 1 + mentioned),  # the harmonic mean of coverage and factuality
    }
    if not picked:
        values = dict.fromkeys(values) | {"coverage": 0 if is_denied else None}
    return values | {
        "partly_read": int(is_denied),
        "cannot": int(picked == UNMENTIONED),
        "unparsed": int(picked is None),
        "picked": picked,
    }


def build_coverage_metrics(docs: Sequence[Doc]) -> list[Metric]:
    """Builds the metrics of how many of the set's true claims the captions state."""
    overall = [
        *map(share, ("coverage", "factuality", "mentioned")),
        Metric("f1", RATIO, bounds=SHARE),
    ]
    return [*overall, share("unparsed", higher_is_better=False), *per_every_group(overall, docs)]


def score_listed_claim(doc: Doc, verdicts: Sequence[str | None]) -> Outcome:
    """Scores the verdict on a caption's own claim. Anything but "supported", even an unparsed
    verdict, counts against the precision. Each image's weights add up to 1."""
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


def build_precision_metrics(docs: Sequence[Doc]) -> list[Metric]:
    """Builds the metrics of how many of the captions' own claims are supported."""
    precision = Metric("precision", RATIO, bounds=SHARE)
    invented, unverified, unparsed = (
        share(name, higher_is_better=False) for name in ("invented", "unverified", "unparsed")
    )
    count = Metric("claims", RATIO, higher_is_better=None, bounds=AMOUNT)
    by_group = per_every_group([precision, invented], docs)
    return [precision, invented, unverified, count, unparsed, *by_group]


def list_table_columns(scored: Scored) -> list[str]:
    """Returns the metrics that the main table shows beside the headline."""
    return [name for name in ("invented", "unverified") if name in scored.metrics]


def build_notes(scored: Scored) -> list[Note]:
    """Returns notes on the protocol, and on captions that make no claim."""
    notes = media_sets.build_protocol_notes(scored)
    if silent := [get_caption_id(doc) for doc in scored.docs if doc.get("among") == 0]:
        notes.append(
            kinds.SILENT_CAPTIONS(silent, total=len(set(map(get_caption_id, scored.docs))))
        )
    return notes


def build_tables(scored: Scored) -> list[Table]:
    """Builds a table of the main metrics for each labelled group, such as category."""
    names = [name for name, metric in scored.metrics.items() if not metric.only]
    groups = media_sets.list_labelled_groups(scored)
    return [scored.group_table(group, names[:-1]) for group in groups]  # the last is `unparsed`


def read_verdicts(path: Path, docs: Documents) -> Replies:
    """Reads a file of verdicts as replies. Raises if a verdict is only an ambiguous denial."""
    columns = ("verdict", "response", "model_response")
    texts = read_texts(DataFile(path), *columns, contents=docs.list_contents())
    # Without "unknown" beside it, "false" could also stand for a claim that goes unmentioned.
    has_unknown = any(read_truth_value(text) == UNMENTIONED for text in texts.values())
    questions = {doc["id"] for doc in docs if doc.get("is_question")}
    for name, text in texts.items():
        if has_unknown or name in questions:
            texts[name] = read_truth_value(text) or text
    # Leaving out just the verdicts against a caption would raise its factuality.
    if denied := [name for name, text in texts.items() if is_bare_denial(text)]:
        raise InputError(
            f"{path}: {len(denied)} verdict(s), such as {excerpt(texts[denied[0]])}, could mean "
            f"either that the caption says otherwise or that it does not say: {join_few(denied)}. "
            f"Write each verdict as {SUPPORTED}, {CONTRADICTED} or {UNMENTIONED}."
        )
    return {name: [text] for name, text in texts.items()}


def format_claim(doc: Doc) -> str:
    """Returns a claim for the report, and says whether the set or the caption makes it."""
    if "among" not in doc:
        return f"The set's claim: {doc['question']}"
    return f"The caption's claim: {doc['question']}" if doc["among"] else "The caption is silent."


def classify_claim(outcome: Outcome) -> str:
    """Returns a claim's verdict for the report. A caption's own claim is named as in the table."""
    verdict: str = outcome["picked"] or "unparsed"
    return _OWN_CLAIM_VERDICTS.get(verdict, verdict) if "invented" in outcome else verdict


def build_figures(section: Section) -> list[Plot]:
    verdicts = [SUPPORTED, UNMENTIONED, CONTRADICTED, "unparsed"]
    if section.runs[0].definition.has_varying_items:
        verdicts = [_OWN_CLAIM_VERDICTS.get(verdict, verdict) for verdict in verdicts]
    return report.build_figures(section, verdicts)


BENCHMARK = Benchmark(
    name="claims",
    tasks=[_COVERAGE_TASK, _REFERENCE_TASK, _CHECKER_TASK],
    choose_tasks=choose_tasks,
    tables=build_tables,
    reader_tests=list_audit_tests,
    columns=list_table_columns,
    remarks=build_notes,
    read_native=read_verdicts,
    export=None,  # it has no leaderboard
    figures=build_figures,
    domains=["category"],
    items=ItemView(
        truth=lambda doc: doc["target"] if "among" in doc else "",
        question=format_claim,
        verdict=classify_claim,
    ),
    must_match=media_sets.MUST_MATCH,
    row_documents=build_row_documents,
    row_columns=("claims", "reference"),
    recognises=data.has_claims,
    set_name=media_sets.get_public_set_name,
)
