import json
from dataclasses import dataclass

from lm_eval.api.model import LM
from lm_eval.evaluator import evaluate
from lm_eval.tasks import TaskManager

import tellback


@dataclass
class Seen:
    """One request as a model saw it. Each image is reduced to the colour of its centre."""

    text: str
    system: str
    colors: list
    sizes: list
    settings: dict
    parts: list | str = ""  # of the message, as a server got them

    @classmethod
    def of(cls, messages, images, settings):
        system = messages[0]["content"] if len(messages) > 1 else ""
        colors = [image.getpixel((image.width // 2, image.height // 2)) for image in images]
        return cls(messages[-1]["content"], system, colors, [i.size for i in images], settings)

    def letter_of(self, option):
        lines = self.text.split("Options:\n")[-1].split("\n")
        return next(line[0] for line in lines if line[3:] == option)


class ScriptedLM(LM):
    MULTIMODAL = True
    tokenizer_name = "scripted"

    def __init__(self, script=lambda seen: "A", **_):
        super().__init__()
        self.script, self.seen, self.batches = script, [], []

    def apply_chat_template(self, chat_history, add_generation_prompt=True):
        return json.dumps(chat_history)

    def generate_until(self, requests):
        self.batches.append(len(requests))
        replies = []
        for context, settings, *media in (request.args for request in requests):
            templated = context.startswith('[{"role"')
            messages = json.loads(context) if templated else [{"content": context}]
            self.seen.append(Seen.of(messages, media[0]["visual"] if media else [], settings))
            replies.append(self.script(self.seen[-1]))
        return replies

    def loglikelihood(self, requests):
        raise NotImplementedError

    loglikelihood_rolling = loglikelihood


def load_tasks(names, metadata):
    manager = TaskManager(
        include_path=str(tellback.path()), include_defaults=False, metadata=metadata
    )
    return manager.load(names)


def stock(task, lm, options, *, chat=True, gen_kwargs=None, **settings):
    """Run a task on the harness alone, as `lm_eval` does."""
    loaded = load_tasks([task], {"tellback": options})
    loaded["tasks"][task].set_config("generation_kwargs", gen_kwargs or {}, update=True)
    output = evaluate(lm=lm, task_dict=loaded, apply_chat_template=chat, **settings)
    return output["results"][task], output["samples"][task]
