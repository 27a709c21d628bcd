# tellback wrote these settings. Repeat the run with: tellback run --config THIS_FILE
benchmarks:
- encqa
model: in memory
model_args:
  model: first
reader: in memory
reader_args:
  model: reader
data: data/encqa.parquet
task: encqa,encqa_cot,encqa_blind
limit: 2
seed: 1234
chat_template: true
calibrate: false
stock: false
report: false
output_path: encqa
race: false
