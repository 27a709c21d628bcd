"""Every kind of note that shared code makes, with its wording, its level and its effect."""

from tellback.results.notes import NoteKind
from tellback.utils.stats.intervals import MIN_TRUSTED_CLUSTERS

NO_SCORE = NoteKind(
    "no_score",
    "There is no score, because {count} of {total} replies are {state}[: {ids}].[ `tellback score` "
    "gives one in spite of them, with --option allow_unfinished=true.]",
    "warning",
    "stops",
)

# What a score covers, and who read it
LIMIT = NoteKind(
    "limit",
    "--limit was set, so this covers a sample of {count} of the {total} {unit}.",
    footnote="A subset of {count:,} of the {total:,} {unit}, not the whole set.",
    is_of_a_sample=True,
)
FEWER_QUESTIONS = NoteKind(
    "fewer_questions",
    "questions_per_item was set, so the set keeps {count} of its {total} questions: up to {most} "
    "for each of the {unit}.",
    footnote="A subset of the questions: up to {most} for each of the {unit}.",
)
_RAN_ON = "It ran on {count:,} of the {total:,} {unit}"
RACE_STOPPED = NoteKind(
    "race_stopped",
    "The race stopped it after {count} of the {total} {unit}, as it was clearly behind {leader}"
    "< ({evidence})>.",
    footnote=_RAN_ON
    + ": the race stopped it there, as it was clearly behind {leader}< ({evidence})>.",
    is_of_a_sample=True,
)
RACE_WON = NoteKind(
    "race_won",
    "The race ended after {count} of the {total} {unit}, as all the others were clearly behind.",
    footnote=_RAN_ON + ": the race ended there, as all the others were clearly behind.",
    is_of_a_sample=True,
)
RACE_FINISHED = NoteKind(
    "race_finished",
    "It has replies for the whole race, on {count} of the {total} {unit}.",
    footnote=_RAN_ON + ", which is the whole race.",
    is_of_a_sample=True,
)
SUBSET = NoteKind(
    "subset",
    "This is a subset, not the whole benchmark: no {what} for {count} of {total} ids[: {ids}].",
    footnote="A subset of {items:,} items, not the whole set.",
)
SPLIT = NoteKind(
    "split", "This covers only the split {split}.", footnote="A subset: only the split {split}."
)
UNOFFICIAL_READER = NoteKind(
    "unofficial_reader",
    "The reader is {reader}; only scores read by {official} are official.",
    footnote="Unofficial: read by {reader}, not by {official}.",
)
UNKNOWN_READER = NoteKind(
    "unknown_reader",
    "These replies came from a file that does not name their reader, so it cannot be checked that "
    "other runs had the same one.",
    "warning",
)
NO_DOCUMENTS = NoteKind(
    "no_documents",
    "{count} of {total} items are left out, because the replies of {task} gave nothing to ask "
    "about them[: {ids}].",
    "warning",
    footnote="{count:,} of {total:,} items gave nothing to ask about, and are left out.",
)
BASE_MODEL = NoteKind(
    "base_model",
    "The adapter in {adapter} is still zero, so its replies are those of its base model, {base}.",
    "warning",
    footnote="The {role}'s adapter is still zero, so this is its base model.",
)
OVERRIDDEN = NoteKind(
    "overridden",
    "The {role} ran without its own {parts}, since its arguments name others.[ To use its own, "
    "leave `processor` and `tokenizer` out of its arguments.]",
    "warning",
)
OUR_PROTOCOL = NoteKind(
    "our_protocol",
    "This is {set}'s data with tellback's prompts and metrics, so it is not {set}'s own score.",
    effect="footnote",
)
VIDEO_INPUT = NoteKind("video_input", "The model got each clip as {how}.", effect="footnote")
DEMO = NoteKind("demo", "This is a demo set, so this is not a benchmark score.", effect="footnote")
READ_AGAIN = NoteKind(
    "read_again",
    "This ran as version {then} of {task}. The prompts are unchanged, so version {now} has read "
    "its replies again, and its scores may differ from before.",
)
OTHER_PROMPTS = NoteKind(
    "other_prompts",
    "This ran as version {then} of {task}, whose prompts may differ from those of version {now}, "
    "which has read its replies.",
    "warning",
)

# The replies
UNFINISHED = NoteKind(
    "unfinished",
    "{count} of {total} replies are unfinished[: {reasons}]. They score as unparsed.",
    "warning",
    footnote="{count:,} replies were unfinished, refused or missing, and score as unparsed.",
)
UNFINISHED_CAPTIONS = NoteKind(
    "unfinished_captions",
    "{count} of {total} replies are unfinished[: {reasons}]. They are empty captions.",
    "warning",
)
UNREAD = NoteKind(
    "unread",
    "{count} of {total} replies are {state}< under the {filter} filter>.",
    effect="footnote",
)
LEFT_OUT = NoteKind(
    "left_out",
    "{count} of {total} items are unparsed and nothing is filled in for them[ ({ids})]. The "
    "metrics stand on {scored} items.",
    footnote="{count:,} of {total:,} replies are unparsed, and their items are left out.",
)
PARTLY_READ = NoteKind(
    "partly_read",
    "{count} of {total} replies give no clear verdict[ ({ids})]. They count against {kept}, and "
    "are left out of {others}.",
    effect="footnote",
)
WITHHELD = NoteKind(
    "withheld",
    "No value is given for {metrics}, because {why}.[ Use a stronger model in that role.]",
    "warning",
)
MOSTLY_UNREAD = NoteKind(
    "mostly_unread",
    "MOST REPLIES ARE {state} ({count} of {total}< under the {filter} filter>), so this result "
    "says little about the model. Look at any other filter's score, and check the model's chat "
    "template, weights and max_gen_toks.",
    "warning",
    footnote="Most replies are unread: {count:,} of {total:,}< under the {filter} filter>.",
)
FILTERS_DISAGREE = NoteKind(
    "filters_disagree",
    "The official and flexible filters read {count} of {total} replies differently, so look at "
    "both scores.",
    "warning",
    footnote="The official and flexible filters read {count:,} of {total:,} replies differently.",
)
CUT_OFF = NoteKind(
    "cut_off",
    "the limit of {tokens} tokens cut off replies for {count} of {total} items[: {ids}].",
    effect="footnote",
)
FILLED_CONTEXT = NoteKind(
    "filled_context",
    "the server's context of {tokens} tokens cut off replies for {count} of {total} items[: {ids}]."
    "[ Restart it with a larger one, such as vLLM's --max-model-len, and run the command again.]",
    "warning",
    footnote="The server's context cut off replies for {count:,} of {total:,} items.",
)
ASKED_AGAIN = NoteKind(
    "asked_again",
    "the limit of {tokens} tokens cut off replies for {count} of {total} items before their "
    "answer, so these were asked again with more room[: {ids}].",
    effect="footnote",
)
READ_RATINGS = NoteKind(
    "read_ratings",
    "The ratings of {count} of {total} items were read from the judge's reply, and are not means "
    "under its token probabilities.",
    effect="footnote",
)
REASONING = NoteKind(
    "reasoning",
    "{count} of {total} replies had reasoning{although}. It is kept in the samples file, and only "
    "what follows it is read.",
)
UNCHECKED_SERVER = NoteKind(
    "unchecked_server",
    "The server of {model} gave no reply, so its stored replies are used without a check that it "
    "still has the same model.[{why}]",
    "warning",
)
FELL_BACK = NoteKind(
    "fell_back",
    "replies came from the slower stock path, because {why}. They are not affected.",
)
ADAPTED = NoteKind("adapted", "to suit the server, {changes}.", effect="footnote")
STOCK_COMMAND = NoteKind("stock_command", "{text}")

# Question sets and captions
LABELS = NoteKind("labels", "The questions are {labels}.", effect="footnote")
ALIKE_LABELS = NoteKind(
    "alike_labels",
    "Some labels of {group} differ only in capitals, spaces or how an accent is stored, and each "
    "is scored apart.[ If they mean the same, spell them alike in the data.]",
)
SHARED_MEDIA = NoteKind(
    "shared_media",
    "The set's {total} ids stand for {count} different images or clips, and each of those counts "
    "as one cluster.",
)
UNUSABLE_QUESTIONS = NoteKind(
    "unusable_questions",
    "{count} of {total} questions cannot be used and are left out[: {faults}].",
    effect="footnote",
)
WHERE_OPEN_ONES_RUN = "`tellback run answers` asks the open questions of the same file."
OPEN_QUESTIONS = NoteKind(
    "open_questions", f"{UNUSABLE_QUESTIONS.wording} {WHERE_OPEN_ONES_RUN}", effect="footnote"
)
ANSWER_TWICE = NoteKind(
    "answer_twice",
    "In {count} question(s) the right option appears twice, and the flexible filter takes either "
    "copy[: {ids}].",
)
EMPTY_CAPTIONS = NoteKind(
    "empty_captions", "{count} of {total} captions are empty[: {ids}].", effect="footnote"
)
SILENT_CAPTIONS = NoteKind(
    "silent_captions",
    "No claim was listed for {count} of {total} captions, which get a precision of 0[: {ids}].",
    effect="footnote",
)
LOST_CAPTIONS = NoteKind(
    "lost_captions",
    "{count} of {total} captions were unfinished or refused, and are read as empty[: {ids}].",
    "warning",
)
NULL_CAPTIONS = NoteKind(
    "null_captions",
    "{count} of {total} captions are only a word for a missing value, such as {word}, and are "
    "read as they stand[: {ids}].",
    "warning",
)
EDITED_CAPTIONS = NoteKind(
    "edited_captions",
    "{file} was edited after {model} wrote it, so this is not that model's score.",
    "warning",
)
EDITED_SCORES = NoteKind(
    "edited_scores", "{file} was edited after the run, and your edited values are used.", "warning"
)

# Controls
CONTROL_UNREAD = NoteKind(
    "control_unread",
    "{count} of {total} replies for the {control} score are unfinished, refused or name no "
    "answer. They count as wrong, so that score is too low.",
    effect="footnote",
)
CONTROL_LEFT_OUT = NoteKind(
    "control_left_out",
    "The {control} score leaves out {count} of {total} {what}.",
    effect="footnote",
)
BLIND_UNREAD = NoteKind(
    "blind_unread",
    "{count} of the reader's {total} blind replies are unparsed, so guessable questions were not "
    "found. Use a reader that answers with a letter.",
    "warning",
)
CONTROL_LOST = NoteKind(
    "control_lost",
    "Its {control} score is missing or was edited, so it is left out. Run its command again to "
    "restore it.",
    "warning",
)

# Other tools' logs
SCORED_FAILURES = NoteKind(
    "scored_failures",
    "{count} of {total} requests failed, and {tool} scored their error messages as replies.",
    "warning",
)
EMPTY_REPLIES = NoteKind(
    "empty_replies",
    "{count} of {total} replies are empty.[ Some backends log a failed request that way.]",
    effect="footnote",
)
LATEST_RUN = NoteKind(
    "latest_run",
    "This is the latest of several runs in its folder, whose model arguments differ in {names}.",
    effect="footnote",
)
UNKNOWN_CLUSTERS = NoteKind(
    "unknown_clusters",
    "The log does not say which items share an image. If some do, the errors and p-values are too "
    "small.",
    effect="footnote",
)

# Runs side by side
NOT_ALIKE = NoteKind(
    "not_alike",
    "{a} and {b} differ in {differences}. Their difference is not the models' alone.{hint}",
    "warning",
    footnote="These runs were not made alike: they differ in {aspects}.",
)
OTHER_SETTINGS = NoteKind(
    "other_settings", "Unlike another run here, this one had {settings}.", effect="footnote"
)
OTHER_COMMAND = NoteKind(
    "other_command",
    "This had {parts} than {task} in the same row.[ To make both alike, run them in one command.]",
    "warning",
)
SHARED_ITEMS = NoteKind(
    "shared_items",
    "These scores are on the {count} items that every run here has a score for.",
    effect="footnote",
)
COMPARED_ON_SHARED_ITEMS = NoteKind(
    "compared_on_shared_items",
    "Each score is on its row's own items. The ranks, tests and verdict go by the {count} items "
    "that all ranked rows have.",
    effect="footnote",
)
SHARED_RANKED_ITEMS = NoteKind(
    "shared_ranked_items",
    "The ranked scores are on the {count} items that each of their runs has a score for.",
    effect="footnote",
)
SHARED_TESTED_ITEMS = NoteKind(
    "shared_tested_items",
    "Scores with a standard error are on the {count} items that every run here has. An untested "
    "score is on all of its own run's items.",
    effect="footnote",
)
SHARED_RAW_ITEMS = NoteKind(
    "shared_raw_items",
    "The raw scores are on the {count} items that every run here has a raw score for.",
    effect="footnote",
)
PAIRED_ITEMS = NoteKind(
    "paired_items", "These differences are on {count} items that both runs have.", effect="footnote"
)
INCOMPLETE = NoteKind(
    "incomplete",
    "{run} is left out, because its run failed or has not finished. Its run.json says why.",
    "warning",
)
NOT_REPLACED = NoteKind(
    "not_replaced",
    "A later command in the folder of {run} has not finished, so this is the result before it.",
    "warning",
)
OTHER_SET = NoteKind(
    "other_set", "Runs on different data sets have separate columns, and are not compared."
)
FEW_CLUSTERS = NoteKind(
    "few_clusters",
    "With only {count} {noun}, the errors and intervals are rough.",
    summary=f"With under {MIN_TRUSTED_CLUSTERS} independent items, the errors and intervals "
    "are rough.",
)
UNEVEN_CLUSTERS = NoteKind(
    "uneven_clusters",
    "A few of the {count} {noun} hold most of the items, so the standard errors are too small. "
    "The intervals and tests allow for that.",
)
NO_WIDTH = NoteKind(
    "no_width",
    "An interval has no width because every cluster gave the same value and the metric has no "
    "bounds. Other items could still give other values.",
)
FOOTNOTE = NoteKind("footnote", "{text}", footnote="{text}")  # in a benchmark's own words
