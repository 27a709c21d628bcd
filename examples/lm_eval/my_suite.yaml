group: my_suite
task:
  - task: encqa
  - task: crai
    metadata:
      tellback: {data: CRAI-Bench, culture: Omani}
