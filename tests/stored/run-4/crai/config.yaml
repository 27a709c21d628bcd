# tellback wrote these settings. Repeat the run with: tellback run --config THIS_FILE
benchmarks:
- crai
model: in memory
model_args:
  model: first
output_path: crai
reader: in memory
reader_args:
  model: reader
data: data/crai
task: crai,crai_dimensions
race: false
seed: 1234
chat_template: true
calibrate: true
stock: false
report: false
