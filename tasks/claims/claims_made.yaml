task: claims_made
include: verdict.yml
answered_by: reader
reads: claims_list
documents: !function tellback.tasks.claims.hooks.build_reference_documents
documents_from: !function tellback.tasks.claims.hooks.build_listed_claim_documents
doc_to_text: |-
  Caption: {{ target | quoted }}

  Is the claim below supported, contradicted or unmentioned in this caption? Reply with one word.
  Claim: {{ question | quoted }}
known_reply: !function tellback.tasks.claims.hooks.get_verdict_without_reader
reader_checks: !function tellback.tasks.claims.reader_tests.choose_verdict_tests
process_results: !function tellback.tasks.claims.hooks.score_listed_claim
metrics: !function tellback.tasks.claims.hooks.build_precision_metrics
headline: precision,flexible
metadata:
  version: 3
  same_prompts_as: [2]
