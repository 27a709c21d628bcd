task: prism_graded
include: ../grading.yml
reads: prism
replaces: prism
controls: [blind, direct]
options: !function tellback.tasks.prism.data.PrismOptions
documents: !function tellback.tasks.prism.hooks.build_grading_documents
qualifier: !function tellback.tasks.prism.hooks.describe_protocol
is_own_set: true
own_title: prism, tellback's prompts
known_reply: !function tellback.tasks.prism.hooks.grade_without_reader
process_results: !function tellback.tasks.prism.hooks.score_by_grade
metrics: !function tellback.tasks.prism.hooks.build_metrics
headline: acc,flexible
metadata:
  version: 1
