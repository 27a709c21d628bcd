task: encqa_caption
include: ../defaults.yml
answered_by: model
options: !function tellback.tasks.encqa.through_captions.ChartCaptionOptions
documents: !function tellback.tasks.encqa.through_captions.build_caption_documents
unit: charts
doc_to_image: !function tellback.tasks.documents.images
# The option `prompt_text` is the instruction.
doc_to_text: |-
  {% if inputs.instruction -%}
  {{ inputs.instruction }}
  {%- else -%}
  Describe this chart in detail. Give its axes and its legend, and the label, value, size, color and shape of each mark.
  {%- endif %}
generation_kwargs:
  until: []
  temperature: 0.0
  max_gen_toks: 1024
filter_list:
  - name: flexible
    filter:
      - function: custom
        filter_fn: !function tellback.captions.captioning.strip_caption
headline: words,flexible
metadata:
  version: 1
