# The control `direct`: the model gets the media just as it did for the caption, and a question.
description: null
doc_to_text: |-
  Question: {{ question }}
  {% if options -%}
  Options:
  {% for option in options %}{{ "ABCDEFGHIJKLMNOPQRSTUVWXYZ"[loop.index0] }}. {{ option }}
  {% endfor %}Reply with the letter of the best option alone.
  {%- else -%}
  Reply with the answer alone: a number, a word or a short phrase.
  {%- endif %}
metadata:
  version: 1
