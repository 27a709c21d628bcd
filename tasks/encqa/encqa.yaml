task: encqa
include: ../defaults.yml
tag: [tellback_vision, tellback_public]
options: !function tellback.tasks.options.Options
documents: !function tellback.tasks.encqa.hooks.build_documents
unit: charts
qualifier: !function tellback.tasks.encqa.hooks.describe_generated_data
doc_to_image: !function tellback.tasks.documents.images
# The paper's prompt (Mukherjee et al., arXiv:2508.04650), with its spaces before line breaks.
doc_to_text: |
  {% if answer_type == "multiple_choice" -%}
  Answer using only a single word or letter from the options provided.
  {%- elif answer_type == "numeric" -%}
  Answer using only a single number.
  {%- else -%}
  Answer choosing only from the options provided, your answer should be just a simple comma separated list.
  {%- endif %}{{ " " }}
  {{ question }}
  {%- if options %}
  Options: {{ options | join(", ") }}
  {%- endif %}
generation_kwargs:
  until: []
  temperature: 0.0
  max_gen_toks: 64
filter_list:
  - name: official
    filter:
      - function: custom
        filter_fn: !function tellback.tasks.encqa.hooks.parse_officially
  - name: flexible
    filter:
      - function: custom
        filter_fn: !function tellback.tasks.encqa.hooks.parse_flexibly
process_results: !function tellback.tasks.encqa.hooks.score_answer
metrics: !function tellback.tasks.encqa.hooks.build_metrics
headline: acc,official
metadata:
  version: 4
  same_prompts_as: [1, 2, 3]
