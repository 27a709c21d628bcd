include: _common_yaml
task: first_half
process_docs: !function scoring.keep_first_half
process_results: !function scoring.score_as_number
metric_list:
  - {metric: acc, aggregation: mean, higher_is_better: true}
