task: answers_caption
include: ../captioning.yml
options: !function tellback.tasks.answers.data.AnswersOptions
documents: !function tellback.tasks.answers.hooks.build_caption_documents
metadata:
  version: 1
