# tellback wrote these settings. Repeat the run with: tellback run --config THIS_FILE
benchmarks:
- captionqa
output_path: audited
reader: in memory
reader_args:
  model: reader
captions: data/captionqa/captions.json
data: data/captionqa
race: false
seed: 1234
chat_template: true
calibrate: false
stock: false
report: false
