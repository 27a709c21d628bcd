task: encqa_cot
include: encqa.yaml
tag: []
# The paper's prompt (Mukherjee et al., arXiv:2508.04650), with its spaces before line breaks.
doc_to_text: |-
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
  Think step by step, fully considering all parts of the image. Format your response as Rationale:{{ " " }}
   Answer:
generation_kwargs:
  until: []
  temperature: 0.0
  max_gen_toks: 1024
headline: acc,flexible # the official parser fails the format that this prompt asks for
metadata:
  version: 4
  same_prompts_as: [1, 2, 3]
