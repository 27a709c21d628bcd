# The control `blind`: a reader's multiple-choice task, with an empty caption and no way to abstain.
control_documents: !function tellback.captions.controls.build_blind_documents
process_results: !function tellback.captions.controls.score_letter
metrics: !function tellback.captions.controls.build_metrics
headline: acc
metadata:
  version: 2
  same_prompts_as: [1]
