task: encqa
include: ../defaults.yml
options: !function tellback.tasks.options.Options
documents: !function tellback.tasks.encqa.hooks.documents
doc_to_image: !function tellback.tasks.documents.images
doc_to_text: !function tellback.tasks.encqa.hooks.direct_prompt
generation_kwargs:
  until: []
  temperature: 0.0
  max_gen_toks: 64
filter_list:
  - name: official
    filter:
      - function: custom
        filter_fn: !function tellback.tasks.encqa.hooks.official
  - name: flexible
    filter:
      - function: custom
        filter_fn: !function tellback.tasks.encqa.hooks.flexible
process_results: !function tellback.tasks.encqa.hooks.outcome
metrics: !function tellback.tasks.encqa.hooks.metrics
headline: acc,official
metadata:
  version: 1
