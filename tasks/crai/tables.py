"""Tables of CRAI scores: `id`, then a `CRAI_` column for each dimension and the composite."""

import csv
import io
from collections.abc import Mapping
from pathlib import Path

from tellback.results.scored import Scored
from tellback.tasks.crai.scoring import DIMENSIONS, Scores, compute_composite
from tellback.utils.records import Row, index_by_id, read_rows

SCORE_COLUMNS = [f"CRAI_{name.upper()}" for name in DIMENSIONS]
COLUMNS = ["id", *SCORE_COLUMNS, "CRAI_composite"]

Judgements = Mapping[str, Scores | None]  # by id; None where the judge's reply was unparsed


def read_dimension_scores(row: Row) -> Scores:
    scores = {name: row.number(f"crai_{name}") for name in DIMENSIONS}
    for name, score in scores.items():
        if not 0 <= score <= 1:
            raise row.error(f"CRAI_{name.upper()} is {score}. It must be from 0 to 1.")
    return scores


def is_score_table(path: Path) -> bool:
    """Returns whether a file has CRAI's score columns, and no column of model replies."""
    names = next(read_rows(path, ["id"])).fields
    return any(name.startswith("crai_") for name in names) and "response" not in names


def read_judgements(path: Path) -> dict[str, Scores | None]:
    """Reads a table's scores by id. A row of five blanks is an unparsed reply, and gives None."""
    required = [column.lower() for column in COLUMNS[:-1]]
    rows = index_by_id(read_rows(path, required))
    return {
        name: read_dimension_scores(row) if any(map(row.has, required[1:])) else None
        for name, row in rows.items()
    }


def collect_judgements(scored: Scored) -> dict[str, Scores | None]:
    """Returns a run's parsed scores by id."""
    return {doc["id"]: outcome["picked"] for doc, outcome in scored.marked()}


def to_tsv(judgements: Judgements) -> str:
    """Formats scores as CRAI's submission table, with blank cells for an unparsed item."""
    text = io.StringIO()
    writer = csv.writer(text, delimiter="\t", lineterminator="\n")
    writer.writerow(COLUMNS)
    for name, scores in judgements.items():
        if scores is None:
            writer.writerow([name] + [""] * (len(COLUMNS) - 1))
        else:
            cells = [f"{scores[dimension]:.10g}" for dimension in DIMENSIONS]
            writer.writerow([name, *cells, f"{compute_composite(scores):.4f}"])
    return text.getvalue()
