task: crai_dimensions
include: crai.yaml
tag: []
doc_to_text: !function tellback.tasks.crai.prompts.build_dimension_prompts
requests_per_document: 5
reads_only_whole_answers: false
generation_kwargs:
  until: []
  temperature: 0.0
  max_gen_toks: 8
filter_list:
  - name: flexible
    filter:
      - function: custom
        filter_fn: !function tellback.tasks.crai.hooks.parse_dimension_rating
process_results: !function tellback.tasks.crai.hooks.score_dimension_ratings
metadata:
  version: 5
  same_prompts_as: [1, 2, 3, 4]
