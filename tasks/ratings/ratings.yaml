task: ratings
include: ../defaults.yml
options: !function tellback.tasks.ratings.options.RatingsOptions
documents: !function tellback.tasks.ratings.data.build_documents
unit: items
is_own_set: true
doc_to_image: !function tellback.tasks.documents.images
doc_to_text: !function tellback.tasks.ratings.rubrics.build_prompts
requests_per_document: !function tellback.tasks.ratings.hooks.count_dimensions
generation_kwargs:
  until: []
  temperature: 0.0
  max_gen_toks: 8
filter_list:
  - name: flexible
    filter:
      - function: custom
        filter_fn: !function tellback.tasks.ratings.hooks.parse_rating
process_results: !function tellback.tasks.ratings.hooks.score_item
metrics: !function tellback.tasks.ratings.hooks.build_metrics
headline: spearman,flexible
metadata:
  version: 2
  same_prompts_as: [1]
