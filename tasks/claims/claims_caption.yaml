task: claims_caption
include: ../captioning.yml
options: !function tellback.tasks.claims.data.ClaimsOptions
documents: !function tellback.tasks.claims.hooks.build_caption_documents
metadata:
  version: 1
