# tellback wrote these settings. Repeat the run with: tellback run --config THIS_FILE
benchmarks:
- encqa
model: in memory
model_args:
  model: first
output_path: encqa
reader: in memory
reader_args:
  model: reader
data: data/encqa.parquet
task: encqa,encqa_cot,encqa_blind
race: false
seed: 1234
chat_template: true
calibrate: false
stock: false
report: false
