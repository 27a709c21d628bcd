task: captionqa
include: ../defaults.yml
tag: tellback_reader
answered_by: reader
reads: captionqa_caption
controls: [blind, direct]
options: !function tellback.tasks.captionqa.data.CaptionQAOptions
documents: !function tellback.tasks.captionqa.hooks.build_question_documents
# The authors' system message and prompt (Yang et al., arXiv:2511.21025).
description: >-
  You are given a caption describing an image, and a question about the image.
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
  max_gen_toks: 4
generation_defaults:
  repetition_penalty: 1.0 # the authors' reader has none, whatever its checkpoint says
filter_list:
  - name: official
    filter:
      - function: custom
        filter_fn: !function tellback.tasks.captionqa.hooks.parse_officially
  - name: flexible
    filter:
      - function: custom
        filter_fn: !function tellback.captions.mcqa.parse_letter_flexibly
process_results: !function tellback.tasks.captionqa.hooks.score_answer
metrics: !function tellback.tasks.captionqa.hooks.build_metrics
title: !function tellback.tasks.captionqa.hooks.choose_title
is_own_set: !function tellback.tasks.captionqa.data.is_own_set
own_title: questions
headline: score,official
metadata:
  version: 5
  same_prompts_as: [1, 2, 3, 4]
