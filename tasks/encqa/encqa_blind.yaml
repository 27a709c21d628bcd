task: encqa_blind
include: encqa.yaml
tag: []
control: blind
documents: !function tellback.tasks.encqa.hooks.build_blind_documents
doc_to_image: null
metadata:
  version: 4
  same_prompts_as: [1, 2, 3]
