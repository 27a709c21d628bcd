# tellback wrote these settings. Repeat the run with: tellback run --config THIS_FILE
benchmarks:
- captionqa
model: in memory
model_args:
  model: first
output_path: captionqa
reader: in memory
reader_args:
  model: reader
data: data/captionqa
race: false
seed: 1234
chat_template: true
calibrate: false
stock: false
report: false
option:
  prompt: long
  blind: true
  direct: true
