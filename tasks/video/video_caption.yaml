task: video_caption
include: ../defaults.yml
tag: tellback_vision
answered_by: model
options: !function tellback.tasks.video.data.VideoOptions
documents: !function tellback.tasks.video.hooks.build_caption_documents
unit: clips
doc_to_image: !function tellback.tasks.documents.frames
# The option `prompt_text` is the instruction.
doc_to_text: |-
  {% if inputs.instruction -%}
  {{ inputs.instruction }}
  {%- elif inputs.video_input is defined and inputs.video_input == "native" -%}
  Describe the video in detail.
  {%- else -%}
  These images are frames of one video, in order. Describe the video in detail.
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
  version: 4
  same_prompts_as: [1, 2, 3] # 1 and 2 had only video_input=frames, and runs record that
