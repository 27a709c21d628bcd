"""vLLM's time on the same prompts, in a process of its own, which may use another Python.

Only the call that generates is timed, after a warm-up. The prefix cache is on, and is emptied
before each repeat.
"""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field


@dataclass(frozen=True)
class Job:
    engine: dict[str, object]  # the arguments of vllm.LLM
    prompts: list[list[int] | str]
    most_tokens: int
    images: list[str] = field(default_factory=list)  # a file for each prompt


@contextmanager
def vllm_ready(
    job: Job, python: str = sys.executable, preload: str | None = None
) -> Iterator[Callable[[], tuple[float, list[str]]]]:
    """Gives a function that runs the job once more, and returns its seconds and replies."""
    settings = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
    settings |= {"LD_PRELOAD": preload} if preload else {}
    ours, theirs = os.pipe()  # its standard output is full of its log
    streams = {"stdin": subprocess.PIPE, "stdout": sys.stderr, "pass_fds": [theirs], "text": True}
    line = [python, __file__, str(theirs)]
    with (
        subprocess.Popen(line, env=os.environ | settings, **streams) as child,
        os.fdopen(ours) as said,
    ):
        os.close(theirs)

        def ask(question: object) -> list:
            print(json.dumps(question), file=child.stdin, flush=True)
            if not (answer := said.readline()):
                raise RuntimeError("vLLM has stopped. Its log is above.")
            return json.loads(answer)

        ask(asdict(job))
        yield lambda: tuple(ask("again"))


def _serve(job: Job) -> Iterator[object]:
    import vllm
    from PIL import Image

    engine = vllm.LLM(enable_prefix_caching=True, generation_config="vllm", **job.engine)
    settings = vllm.SamplingParams(temperature=0, max_tokens=job.most_tokens)
    prompts = [{"prompt" if job.images else "prompt_token_ids": prompt} for prompt in job.prompts]
    for prompt, file in zip(prompts, job.images, strict=False):
        prompt["multi_modal_data"] = {"image": Image.open(file)}
    engine.generate(prompts[:8], settings, use_tqdm=False)
    yield "ready"
    for _ in sys.stdin:
        engine.reset_prefix_cache()
        if job.images:
            engine.reset_mm_cache()
            engine.llm_engine.reset_encoder_cache()
        started = time.perf_counter()
        outputs = engine.generate(prompts, settings, use_tqdm=False)
        seconds = time.perf_counter() - started
        time.sleep(2)  # its worker spins for a moment, which would slow whatever is timed next
        yield seconds, [output.outputs[0].text for output in outputs]


if __name__ == "__main__":
    os.set_inheritable(pipe := int(sys.argv[1]), False)
    for answer in _serve(Job(**json.loads(input()))):
        os.write(pipe, (json.dumps(answer) + "\n").encode())
