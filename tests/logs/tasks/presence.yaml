include: _common_yaml
task: presence
process_docs: !function scoring.drop_pictures
process_results: !function scoring.score_as_objects
metric_list:
  - {metric: first_half, aggregation: !function scoring.average, higher_is_better: true}
  - {metric: accuracy, aggregation: !function scoring.average, higher_is_better: true}
  - {metric: precision, aggregation: !function scoring.compute_precision, higher_is_better: true}
  - {metric: percent, aggregation: !function scoring.average_in_percent, higher_is_better: true}
  - {metric: points, aggregation: !function scoring.add_up, higher_is_better: true}
  - {metric: submission, aggregation: !function scoring.submit, higher_is_better: true}
