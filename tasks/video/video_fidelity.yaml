task: video_fidelity
include: ../defaults.yml
tag: tellback_reader
answered_by: reader
reads: video_caption
controls: [blind, direct]
options: !function tellback.tasks.video.data.VideoOptions
documents: !function tellback.tasks.video.hooks.build_question_documents
description: >-
  You are given a caption describing a video, and a question about the video.
  Answer with a SINGLE LETTER (A, B, C, ...), no explanation.
doc_to_text: |-
  Caption:
  {{ inputs.caption }}

  Question:
  {{ question }}

  Options:
  {% for option in options %}{{ "ABCDEFGHIJKLMNOPQRSTUVWXYZ"[loop.index0] }}. {{ option }}
  {% endfor %}
  Answer:
generation_kwargs:
  until: []
  temperature: 0.0
  max_gen_toks: 8
filter_list:
  - name: flexible
    filter:
      - function: custom
        filter_fn: !function tellback.captions.mcqa.parse_letter_flexibly
process_results: !function tellback.tasks.video.hooks.score_answer
metrics: !function tellback.tasks.video.hooks.build_metrics
title: !function tellback.tasks.video.hooks.choose_title
is_own_set: !function tellback.captions.media_sets.is_own_set
headline: fidelity,flexible
metadata:
  version: 6
  same_prompts_as: [1, 2, 3, 4, 5]
