task: captionqa_caption
include: ../defaults.yml
options: !function tellback.tasks.captionqa.data.CaptionQAOptions
documents: !function tellback.tasks.captionqa.hooks.image_documents
doc_to_image: !function tellback.tasks.documents.images
doc_to_text: !function tellback.tasks.captions.instruction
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
  version: 1
