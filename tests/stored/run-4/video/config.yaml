# tellback wrote these settings. Repeat the run with: tellback run --config THIS_FILE
benchmarks:
- video
model: in memory
model_args:
  model: first
output_path: video
reader: in memory
reader_args:
  model: reader
data: data/video
gen_kwargs:
  temperature: 0.7
  top_p: 0.9
race: false
seed: 7
chat_template: true
calibrate: false
stock: false
report: false
option:
  abstention: true
  blind: true
  direct: true
