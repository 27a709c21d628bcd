# tellback wrote these settings. Repeat the run with: tellback run --config THIS_FILE
benchmarks:
- crai
model: in memory
model_args:
  model: first
reader: in memory
reader_args:
  model: reader
data: data/crai
task: crai,crai_dimensions
limit: 2
seed: 1234
chat_template: true
calibrate: true
stock: false
report: false
output_path: crai
race: false
