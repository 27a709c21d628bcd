# tellback wrote these settings. Repeat the run with: tellback run --config THIS_FILE
benchmarks:
- captionqa
models:
- name: good
  model: in memory
  model_args:
    model: good
- name: near
  model: in memory
  model_args:
    model: near
- name: poor
  model: in memory
  model_args:
    model: poor
output_path: race
reader: in memory
reader_args:
  model: reader
data: data/race
race: true
seed: 1234
chat_template: true
calibrate: false
stock: false
report: false
