task: views
include: ../defaults.yml
options: !function tellback.tasks.views.hooks.ViewsOptions
documents: !function tellback.tasks.views.hooks.documents
doc_to_image: !function tellback.tasks.documents.images
doc_to_text: !function tellback.tasks.views.hooks.prompts
requests_per_document: 2
generation_kwargs:
  until: []
  temperature: 0.0
  max_gen_toks: 4
filter_list:
  - name: flexible
    filter:
      - function: custom
        filter_fn: !function tellback.tasks.views.hooks.number
process_results: !function tellback.tasks.views.hooks.outcome
metrics: !function tellback.tasks.views.hooks.metrics
headline: error,flexible
metadata:
  version: 1
