task: captionqa_caption
include: ../defaults.yml
tag: [tellback_vision, tellback_public]
answered_by: model
options: !function tellback.tasks.captionqa.data.CaptionQAOptions
documents: !function tellback.tasks.captionqa.hooks.build_caption_documents
doc_to_image: !function tellback.tasks.documents.images
# The authors' prompts, chosen by the option `prompt`. The option `prompt_text` is the instruction.
doc_to_text: |-
  {% if inputs.instruction is not none -%}
  {{ inputs.instruction }}
  {%- elif inputs.prompt == "simple" -%}
  Describe this image in detail.
  {%- elif inputs.prompt == "short" -%}
  Write a very short caption for the given image.
  {%- elif inputs.prompt == "long" -%}
  Write a very long and detailed caption describing the given image as comprehensively as possible.
  {%- else -%}
  Describe this image from the following perspectives. Skip if no information applies to the specific aspect.
  {% for aspect in inputs.aspects %}
  - {{ aspect }}
  {%- endfor %}
  {%- endif %}
generation_kwargs:
  until: [] # the default would end a caption at its first blank line
  temperature: 0.0
  max_gen_toks: 1024
filter_list:
  - name: flexible
    filter:
      - function: custom
        filter_fn: !function tellback.captions.captioning.strip_caption
headline: words,flexible
metadata:
  version: 3
  same_prompts_as: [1, 2]
