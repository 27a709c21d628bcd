task: checklist_claims
class: !function tellback.tasks.task.TellbackTask
answered_by: reader
reads: checklist_caption
documents: !function hooks.pictures
doc_to_text: |-
  List the separate claims that this caption makes, one on each line.

  {{ inputs.caption }}
metadata:
  version: 1
