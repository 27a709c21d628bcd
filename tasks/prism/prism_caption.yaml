task: prism_caption
include: ../captioning.yml
options: !function tellback.tasks.prism.data.PrismOptions
documents: !function tellback.tasks.prism.hooks.build_caption_documents
metadata:
  version: 1
