"""vLLM's time on the same prompts, in a process of its own, which may use another Python.

Only the call that generates is timed, after a warm-up. The prefix cache is on, and is emptied
before each repeat.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Job:
    engine: dict[str, object]  # the arguments of vllm.LLM
    prompts: list[list[int] | str]
    most_tokens: int
    repeats: int
    images: list[str] = field(default_factory=list)  # a file for each prompt


@dataclass(frozen=True)
class Timing:
    version: str
    seconds: list[float]
    replies: list[str]


def time_vllm(job: Job, python: str = sys.executable, preload: str | None = None) -> Timing:
    settings = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
    settings |= {"LD_PRELOAD": preload} if preload else {}
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder) / "job.json").write_text(json.dumps(asdict(job)))
        line = [python, __file__, str(file)]
        subprocess.run(line, env=os.environ | settings, stdout=sys.stderr, check=True)
        return Timing(**json.loads(file.read_text()))


def _run(job: Job) -> Timing:
    import vllm
    from PIL import Image

    engine = vllm.LLM(enable_prefix_caching=True, generation_config="vllm", **job.engine)
    settings = vllm.SamplingParams(temperature=0, max_tokens=job.most_tokens)
    prompts = [{"prompt" if job.images else "prompt_token_ids": own} for own in job.prompts]
    for prompt, file in zip(prompts, job.images, strict=False):
        prompt["multi_modal_data"] = {"image": Image.open(file)}
    engine.generate(prompts[:8], settings, use_tqdm=False)
    seconds = []
    for _ in range(job.repeats):
        engine.reset_prefix_cache()
        if job.images:
            engine.reset_mm_cache()
            engine.llm_engine.reset_encoder_cache()
        started = time.perf_counter()
        outputs = engine.generate(prompts, settings, use_tqdm=False)
        seconds.append(time.perf_counter() - started)
    return Timing(vllm.__version__, seconds, [output.outputs[0].text for output in outputs])


if __name__ == "__main__":
    exchanged = Path(sys.argv[1])
    exchanged.write_text(json.dumps(asdict(_run(Job(**json.loads(exchanged.read_text()))))))
