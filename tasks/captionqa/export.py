"""Writes and reads the files of CaptionQA's leaderboard and of its authors' script."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from string import ascii_uppercase

from more_itertools import map_reduce

from tellback.captions.earlier import load_earlier
from tellback.captions.mcqa import is_cannot_answer
from tellback.results.notes import Note, warning
from tellback.results.provenance import collect_captions
from tellback.results.scored import Replies, Scored, estimate_metric
from tellback.tasks.benchmark import ExportFlags, Submission, TaskRun
from tellback.tasks.captionqa import data
from tellback.tasks.captionqa.scoring import parse_official_letter
from tellback.tasks.documents import Doc, Documents, get_item_id
from tellback.utils.errors import InputError, join_few
from tellback.utils.files import to_json
from tellback.utils.identity import Content
from tellback.utils.records import DataFile, Row
from tellback.utils.render.tables import Table, to_markdown

_EDITED = "was edited after the run. These are the model's own captions, without those edits."
_SCORE_FILES = ("leaderboard.md", "captionqa_results.json")


def export_run(run: TaskRun, flags: ExportFlags) -> Submission:
    """Builds the leaderboard's captions.json and, if the run has a score, the score's files."""
    options = data.CaptionQAOptions.parse(
        run.record.options | ({"data": flags.data} if flags.data else {})
    )
    loaded = data.load_question_set(options, images=False)
    ids = [item.id for item in data.select_split(loaded, options.split)]
    if flags.data and (foreign := sorted(set(map(get_item_id, run.scored.docs)) - set(ids))):
        raise InputError(
            f"{flags.data}: lacks images that the run has: {join_few(foreign)}. Give the data that "
            "the run was made on."
        )
    captions = _require_all_captions(_collect_captions(run, options), ids, run.record.folder)
    tables, files = [], {}
    if run.definition.reads:
        tables = [_build_leaderboard_table(run)]
        files["leaderboard.md"] = to_markdown(tables, list(map(str, run.notes)))
        files["captionqa_results.json"] = to_json(_format_authors_results(run.scored), indent=2)
    files["captions.json"] = to_json(captions, 2)
    caption_run = run.captioning or run
    notes: list[Note | str] = [f"All {len(ids)} images have a caption by {run.name}."]
    if len(ids) != data.PUBLIC_IMAGES:
        notes.append(
            f"CaptionQA's leaderboard would not take these: it wants its own {data.PUBLIC_IMAGES} "
            "images, and all of them."
        )
    if caption_run.record.is_edited("captions"):
        notes.append(warning(f"{caption_run.record.file('captions')} {_EDITED}"))
    return Submission(len(ids), files, notes, tables, [n for n in _SCORE_FILES if n not in files])


def _collect_captions(run: TaskRun, options: data.CaptionQAOptions) -> dict[str, str]:
    """Returns the scored captions, with the others of the same source if that has not changed."""
    if not (scored := collect_captions(run.scored)):
        raise InputError(
            f"{run.record.folder}: holds a reader's replies and no captions, which are "
            "what the leaderboard takes. Score the replies again with --option captions=FILE."
        )
    if run.captioning:
        return collect_captions(run.captioning.scored)
    if later := run.captioning_beside:
        raise InputError(
            f"{run.record.folder}: its score is for captions by {run.name}, and "
            f"{later.name} has captioned there since. Run the reader again, or export only the "
            f"later captions with --task {later.record.label}."
        )
    if options.captions and Path(options.captions).exists():
        # The file may also have captions for images without questions, which an export needs.
        with suppress(InputError):
            path, contents = Path(options.captions), dict.fromkeys(scored, Content())
            from_file = load_earlier(path, run.definition.captioning, contents, options).texts
            if scored.items() <= from_file.items():
                return from_file
    return scored


def _require_all_captions(
    captions: Mapping[str, str], ids: Sequence[str], source: object
) -> dict[str, str]:
    """Returns the captions of these ids, and raises if any is missing or empty."""
    missing = [name for name in ids if name not in captions]
    empty = [name for name in ids if name in captions and not captions[name].strip()]
    by_kind = {"missing": missing, "empty": empty}.items()
    if problems := [f"{len(v)} caption(s) {kind}: {join_few(v)}" for kind, v in by_kind if v]:
        remedy = "Caption every image, with no --limit or --race."
        raise InputError(f"{source}: {'; '.join(problems)}. {remedy}")
    return {name: captions[name] for name in ids}


def _build_leaderboard_table(run: TaskRun) -> Table:
    """Builds the table of scores overall, by domain and by category, with caveats in its title."""
    scored, record = run.scored, run.record
    is_own_set = data.is_own_set(scored.docs)
    caveats = [
        "own questions, not the benchmark's" if is_own_set else "public split, not the full set"
    ]
    reader = record.model.name if record.model else "an unknown reader"
    if reader != run.benchmark.official_reader:
        caveats.append(f"unofficial: read by {reader}")
    if record.options.get("yes_no") == "paper" or record.limit is not None:
        caveats.append("unofficial: yes_no=paper or --limit was set")
    if unfinished := scored.unfinished.by_id:
        caveats.append(
            f"{len(unfinished)} unfinished replies score as unparsed: {join_few(unfinished)}"
        )
    if run.task != "captionqa":
        caveats.append(f"unofficial: the task is {run.task}")
    parts = [("overall", "all", scored.marked())] + [
        (group, label, part)
        for group in ("domain", "category")
        for label, part in scored.by_group(group).items()
    ]
    rows = []
    for group, label, part in parts:
        score = estimate_metric(scored.metrics["score"], part)[0] or 0.0
        rows.append([group, label, len(part), f"{100 * score:.2f}"])
    kind = "Score through captions" if is_own_set else "CaptionQA score"
    title = f"{kind} in percent ({'; '.join(caveats)})"
    return Table(title=title, columns=["part", "name", "n", "score"], rows=rows)


def _format_authors_results(scored: Scored) -> dict[str, list[dict[str, object]]]:
    """Returns each image's results as the authors' script writes them."""
    return {
        image: [
            {
                "question": doc["question"],
                "choices": doc["choices"],
                "ground_truth": doc["options"][ord(doc["target"]) - ord("A")],
                "model_answer": outcome["picked"],
                "model_response": scored.replies[doc["id"]][0],
                "is_correct": bool(outcome["acc"]),
                "is_cannot_answer": bool(outcome["cannot"]),
                "score": round(outcome["score"], 4),
                "category": doc["category"],
            }
            for doc, outcome in marked
        ]
        for image, marked in map_reduce(scored.marked(), lambda pair: _get_row_id(pair[0])).items()
    }


def _get_row_id(doc: Doc) -> str:
    """Returns the id of a question's row, which the authors' script takes for an image."""
    return str(doc["id"]).rpartition("/")[0]


def read_authors_results(path: Path, docs: Documents) -> Replies | None:
    """Reads a results file of the authors' script as replies. Returns None for any other file."""
    results = DataFile(path).mapping
    if results is None or not all(isinstance(v, list) for v in results.values()):
        return None
    by_image = map_reduce(docs, _get_row_id)
    replies, picks, same_order = {}, {}, True
    for image, entries in results.items():
        if not (questions := by_image.get(image)):
            continue
        for index, entry in enumerate(entries):
            row = Row(f"{path}, {image}, entry {index}", entry)
            if index >= len(questions) or not _is_same_question(row, questions[index]):
                raise row.error(
                    "the data has another question here. Give the --data that this file was made "
                    "from."
                )
            doc = questions[index]
            reply, pick = row.text("model_response", ""), _read_recorded_letter(row, doc)
            same_order &= parse_official_letter(reply, len(doc["options"])) == pick
            replies[doc["id"]], picks[doc["id"]] = [reply], [pick or ""]
    if same_order:
        return replies
    docs.notes.append(
        "This file's options were in another order (its script shuffles only the chosen split), "
        "so both filters use its recorded model_answer in place of the reply."
    )
    return picks


def _is_same_question(row: Row, doc: Doc) -> bool:
    return bool(row.text("question") == doc["question"] and row.texts("choices") == doc["choices"])


def _read_recorded_letter(row: Row, doc: Doc) -> str | None:
    """Returns the letter of the option whose text is the row's `model_answer`, or None if null."""
    row.columns.require("model_answer", advice="Give the file as the authors' script wrote it.")
    if row.fields["model_answer"] is None:
        return None
    picked = row.text("model_answer")
    for letter, option in zip(ascii_uppercase, doc["options"], strict=False):
        if option == picked or (is_cannot_answer(option) and is_cannot_answer(picked)):
            return letter
    raise row.error("its model_answer is none of the options. Check the option yes_no.")
