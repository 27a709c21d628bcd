# The control `direct`: the model gets the media just as it did for the caption, and a question.
description: null
doc_to_text: |-
  {{ question }}
  Reply with the answer alone: a number, a word or a short phrase.
metadata:
  version: 2
  same_prompts_as: [1]
