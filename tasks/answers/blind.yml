# The control `blind`: the reader guesses, with no caption and no way to abstain.
description: |-
  You answer a question about an image or a video that you cannot see. Give your best guess.
  Reply with the answer alone: a number, a word or a short phrase.
doc_to_text: "Question: {{ question }}"
metadata:
  version: 2
  same_prompts_as: [1]
