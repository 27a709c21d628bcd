include: _common_yaml
task: filtered
process_results: !function scoring.score_as_number
filter_list:
  - name: as-written
    filter: [{function: take_first}]
  - name: shouted
    filter: [{function: uppercase}, {function: take_first}]
metric_list:
  - {metric: acc, aggregation: mean, higher_is_better: true}
