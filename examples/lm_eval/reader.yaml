# The text-only reader answers from the captions that vision.yaml made.
model: vllm
model_args:
  pretrained: Qwen/Qwen2.5-72B-Instruct
  tensor_parallel_size: 4
batch_size: auto
tasks: [tellback_reader]
apply_chat_template: true
log_samples: true
output_path: out/reader
metadata:
  tellback:
    captions: out/vision
    video: {data: my-questions}
