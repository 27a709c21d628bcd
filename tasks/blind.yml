# The control `blind`: a reader's multiple-choice task, with an empty caption and no way to abstain.
control_documents: !function tellback.captions.controls.blind_documents
process_results: !function tellback.captions.controls.outcome
metrics: !function tellback.captions.controls.metrics
headline: acc
metadata:
  version: 2
  same_prompts_as: [1]
