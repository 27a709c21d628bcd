task: claims
include: verdict.yml
answered_by: reader
reads: claims_caption
controls: [blind, direct]
documents: !function tellback.tasks.claims.hooks.claim_documents
# The claim comes last, so that everything else is read once for all of a caption's claims.
doc_to_text: |-
  Caption: {{ inputs.caption | quoted }}

  Is the claim below supported, contradicted or unmentioned in this caption? Reply with one word.
  Claim: {{ question | quoted }}
process_results: !function tellback.tasks.claims.hooks.outcome
metrics: !function tellback.tasks.claims.hooks.metrics
headline: coverage,flexible
metadata:
  version: 1
