"""A run in the form that EncQA's scorer takes: the data's own columns, and each reply."""

from tellback.results.task_run import TaskRun
from tellback.tasks.benchmark import ExportFlags, Submission, response_files
from tellback.tasks.encqa.data import source_rows
from tellback.utils.errors import InputError, first_few


def submission(run: TaskRun, flags: ExportFlags) -> Submission:
    source, table = flags.data or run.record.options["data"], []
    asked = {doc["id"]: doc for doc in run.scored.docs}
    for index, row in enumerate(source_rows(str(source) if source else None)[0]):
        if doc := asked.pop(str(index), None):
            if row.text("question") != doc["question"]:
                raise row.error(
                    "this is not the question that the run asked. Give that run's --data."
                )
            fields = {name: value for name, value in row.fields.items() if name != "image"}
            reply = run.scored.replies[doc["id"]][0]
            table.append({"id": doc["id"]} | fields | {"model_response": reply})
    if asked:
        raise InputError(f"The data lacks the rows {first_few(asked)}. Give that run's --data.")
    return response_files(run, table, "model_response")
