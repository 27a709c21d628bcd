task: crai
include: ../defaults.yml
tag: tellback_vision
options: !function tellback.tasks.crai.data.CraiOptions
documents: !function tellback.tasks.crai.hooks.build_documents
unit: reference images
doc_to_image: !function tellback.tasks.documents.images
doc_to_text: !function tellback.tasks.crai.prompts.build_json_prompt
reads_only_whole_answers: true # all five scores or none
generation_kwargs:
  until: []
  temperature: 0.0
  max_gen_toks: 512
filter_list:
  - name: flexible
    filter:
      - function: custom
        filter_fn: !function tellback.tasks.crai.hooks.parse_json_scores
process_results: !function tellback.tasks.crai.hooks.score_json_reply
metrics: !function tellback.tasks.crai.hooks.build_metrics
headline: spearman,flexible
metadata:
  version: 4
  same_prompts_as: [1, 2, 3]
