task: checklist_caption
class: !function tellback.tasks.task.TellbackTask
answered_by: model
documents: !function hooks.pictures
doc_to_image: !function tellback.tasks.documents.images
doc_to_text: Describe this picture.
metadata:
  version: 1
