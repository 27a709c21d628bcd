# The captioning of a set of images or of clips. The option `prompt_text` is the instruction.
include: defaults.yml
answered_by: model
doc_to_image: !function tellback.tasks.documents.media
doc_to_text: |-
  {% if inputs.instruction -%}
  {{ inputs.instruction }}
  {%- elif inputs.video is defined and inputs.video_input != "native" -%}
  These images are frames of one video, in order. {{ inputs.request }}
  {%- else -%}
  {{ inputs.request }}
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
