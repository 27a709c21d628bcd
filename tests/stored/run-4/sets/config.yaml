# tellback wrote these settings. Repeat the run with: tellback run --config THIS_FILE
benchmarks:
- encqa
model: in memory
model_args:
  model: first
output_path: sets
reader: in memory
reader_args:
  model: reader
data: data/few.parquet
race: false
seed: 1234
chat_template: true
calibrate: false
stock: false
report: false
