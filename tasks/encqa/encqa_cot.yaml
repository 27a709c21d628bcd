task: encqa_cot
include: encqa.yaml
doc_to_text: !function tellback.tasks.encqa.hooks.chain_of_thought_prompt
generation_kwargs:
  until: []
  temperature: 0.0
  max_gen_toks: 1024
headline: acc,flexible # the official parser fails the format that this prompt asks for
metadata:
  version: 1
