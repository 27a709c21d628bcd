task: counting
class: !function tellback.tasks.task.TellbackTask
documents: !function hooks.documents
doc_to_image: !function tellback.tasks.documents.images
doc_to_text: How many {{ thing }} are in this image? Answer with a number.
generation_kwargs:
  max_gen_toks: 16
filter_list:
  - name: flexible
    filter:
      - function: custom
        filter_fn: !function hooks.number
process_results: !function hooks.outcome
metrics: !function hooks.metrics
headline: error,flexible
metadata:
  version: 1
