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
process_results: !function tellback.tasks.claims.hooks.made_outcome
metrics: !function tellback.tasks.claims.hooks.made_metrics
headline: invented,flexible
metadata:
  version: 2
