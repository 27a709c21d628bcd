# Every task that shows a model images, each on its own data.
model: hf-multimodal
model_args:
  pretrained: Qwen/Qwen2.5-VL-7B-Instruct
tasks: [tellback_vision]
apply_chat_template: true
log_samples: true
output_path: out/vision
metadata:
  tellback:
    crai: {data: CRAI-Bench, split: dev}
    video: {data: my-questions, frames: 16}
