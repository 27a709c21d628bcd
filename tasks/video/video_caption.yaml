task: video_caption
include: ../defaults.yml
tag: tellback_vision
options: !function tellback.tasks.video.data.VideoOptions
documents: !function tellback.tasks.video.hooks.clip_documents
doc_to_image: !function tellback.tasks.video.hooks.frames
# The option `prompt_text` is the instruction.
doc_to_text: >-
  {{ inputs.instruction
  or "These images are frames of one video, in order. Describe the video in detail." }}
generation_kwargs:
  until: [] # the default would end a caption at its first blank line
  temperature: 0.0
  max_gen_toks: 1024
filter_list:
  - name: flexible
    filter:
      - function: custom
        filter_fn: !function tellback.tasks.captions.caption
process_results: !function tellback.tasks.captions.outcome
metrics: !function tellback.tasks.captions.metrics
headline: words,flexible
metadata:
  version: 2
  same_prompts_as: [1]
