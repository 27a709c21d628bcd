task: claims
include: verdict.yml
answered_by: reader
reads: claims_caption
controls: [blind, direct]
documents: !function tellback.tasks.claims.hooks.build_claim_documents
# The claim comes last, so that everything else is read once for all of a caption's claims.
doc_to_text: |-
  Caption: {{ inputs.caption | quoted }}

  {% if is_question is defined -%}
  Reply to the question below with one word: true, false if the caption says otherwise, or unknown if it does not say.
  Question: {{ question | quoted }}
  {%- else -%}
  Is the claim below supported, contradicted or unmentioned in this caption? Reply with one word.
  Claim: {{ question | quoted }}
  {%- endif %}
filter_list:
  - name: flexible
    filter:
      - function: custom
        filter_fn: !function tellback.tasks.claims.reading.parse_verdict_or_denial
reader_checks: !function tellback.tasks.claims.reader_tests.choose_verdict_tests
process_results: !function tellback.tasks.claims.hooks.score_given_claim
metrics: !function tellback.tasks.claims.hooks.build_coverage_metrics
headline: coverage,flexible
metadata:
  version: 4
  same_prompts_as: [3]
