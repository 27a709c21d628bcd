group: both_halves
task: [first_half, second_half]
aggregate_metric_list:
  - {metric: acc, aggregation: mean, weight_by_size: true}
