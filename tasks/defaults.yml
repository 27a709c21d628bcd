# Included by every task. The harness indexes only *.yaml, so this file is no task itself.
class: !function tellback.tasks.task.TellbackTask
output_type: generate_until
