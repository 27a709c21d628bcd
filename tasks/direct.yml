# The control `direct`: the model gets the media just as it did for the caption, and a question.
control_documents: !function tellback.captions.controls.build_direct_documents
description: null
doc_to_text: |-
  {{ question }}
  {% for option in options %}{{ "ABCDEFGHIJKLMNOPQRSTUVWXYZ"[loop.index0] }}. {{ option }}
  {% endfor %}Answer with the letter.
generation_kwargs:
  max_gen_toks: 8
generation_defaults: null
filter_list:
  - name: flexible
    filter:
      - function: custom
        filter_fn: !function tellback.captions.controls.parse_letter
process_results: !function tellback.captions.controls.score_letter
metrics: !function tellback.captions.controls.build_metrics
headline: acc
metadata:
  version: 3
  same_prompts_as: [1, 2]
