task: terse_charts
include: ../../../tasks/encqa/encqa.yaml
tag: []
doc_to_text: |-
  {{ question }}
  {% if options %}Choose from: {{ options | join(", ") }}. {% endif %}Answer briefly.
metadata:
  version: 1
