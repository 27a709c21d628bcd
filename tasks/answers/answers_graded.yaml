task: answers_graded
include: ../grading.yml
reads: answers
replaces: answers
controls: [blind, direct]
options: !function tellback.tasks.answers.data.AnswersOptions
documents: !function tellback.tasks.answers.hooks.build_grading_documents
qualifier: !function tellback.captions.media_sets.describe_public_data
is_own_set: !function tellback.captions.media_sets.is_own_set
metrics: !function tellback.tasks.answers.hooks.build_metrics
headline: acc,flexible
metadata:
  version: 2
  same_prompts_as: [1]
