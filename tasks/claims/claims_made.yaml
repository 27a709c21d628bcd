task: claims_made
include: verdict.yml
answered_by: reader
reads: claims_list
documents: !function tellback.tasks.claims.hooks.reference_documents
documents_from: !function tellback.tasks.claims.hooks.made_documents
doc_to_text: |-
  Caption: {{ target | quoted }}

  Is the claim below supported, contradicted or unmentioned in this caption? Reply with one word.
  Claim: {{ question | quoted }}
known_reply: !function tellback.tasks.claims.hooks.known_verdict
reader_checks: !function tellback.tasks.claims.reader_tests.choose_verdict_tests
process_results: !function tellback.tasks.claims.hooks.made_outcome
metrics: !function tellback.tasks.claims.hooks.made_metrics
headline: precision,flexible
metadata:
  version: 3
  same_prompts_as: [2]
