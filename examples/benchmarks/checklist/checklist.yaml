task: checklist
class: !function tellback.tasks.task.TellbackTask
answered_by: reader
reads: checklist_claims
documents: !function hooks.pictures
documents_from: !function hooks.checklist
doc_to_text: |-
  Facts: {{ target }}

  Claims:
  {% for claim in claims %}{{ loop.index }}. {{ claim }}
  {% endfor %}
  Do the facts support each claim? Reply with one JSON object, such as {"1": true, "2": false}.
generation_kwargs:
  max_gen_toks: 512
filter_list:
  - name: flexible
    filter:
      - function: custom
        filter_fn: !function hooks.verdicts
process_results: !function hooks.outcome
metrics: !function hooks.metrics
headline: supported,flexible
metadata:
  version: 1
