# tellback wrote these settings. Repeat the run with: tellback run --config THIS_FILE
benchmarks:
- captionqa
- encqa
models:
- name: step-10
  model: in memory
  model_args:
    model: step-10
- name: step-20
  model: in memory
  model_args:
    model: step-20
output_path: sweep
reader: in memory
reader_args:
  model: reader
  think_end_token: </done>
data:
  captionqa: data/captionqa
  encqa: data/encqa.parquet
race: false
seed: 1234
chat_template: true
calibrate: false
stock: false
report: false
option:
  blind: true
