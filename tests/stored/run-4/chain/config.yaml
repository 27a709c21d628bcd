# tellback wrote these settings. Repeat the run with: tellback run --config THIS_FILE
benchmarks:
- claims
model: in memory
model_args:
  model: captioner
output_path: chain
reader: in memory
reader_args:
  model: reader
data: data/claims/claims.jsonl
race: false
seed: 1234
chat_template: true
calibrate: false
stock: false
report: false
option:
  word_limits:
  - 6
