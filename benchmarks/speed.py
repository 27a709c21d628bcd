"""The packed path against the stock back ends: same model, dtype and threads, in one process.

    python benchmarks/speed.py reader DATA [--dtype bfloat16] [--items 4] [--llama_server PATH]
    python benchmarks/speed.py vision DATA

DATA holds `reader-workload`, `captionqa` and `encqa`. Loading is not timed. The baseline is the
harness's unmodified class, at the batch size that was fastest in a trial.
"""

import argparse
import json
import shutil
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import torch
from lm_eval.api.instance import Instance
from lm_eval.models.hf_vlms import HFMultimodalLM
from lm_eval.models.huggingface import HFLM
from more_itertools import map_reduce

from tellback.models.engine import RenderedRequest
from tellback.models.generation import Decoding
from tellback.models.huggingface import load_hugging_face
from tellback.models.packed import decoding
from tellback.models.packed.engine import PackedEngine
from tellback.models.prompt import render
from tellback.models.spec import ModelSpec
from tellback.tasks.captionqa.scoring import official_letter
from tellback.tasks.registry import Registry

READER, VLM = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolVLM-256M-Instruct"


def requests_of(lm: HFLM, name: str, keep, **options) -> tuple[list[RenderedRequest], dict]:
    task = Registry().find(name).task(name)
    parsed, requests = task.options.parse(options), []
    for doc in keep(task.documents(parsed, inputs=True)):
        for r in task.requests(doc):
            context = render(r.prompt, lm, lm.apply_chat_template)
            requests.append(RenderedRequest(str(len(requests)), r.id, r.group, context, r.images))
    return requests, task.decoding(parsed, {}).as_kwargs()


def stock(
    lm: HFLM, requests: Sequence[RenderedRequest], settings: dict, size: int
) -> tuple[float, list]:
    lm.batch_size_per_gpu, instances = size, []
    for r in requests:
        arguments = (r.context, dict(settings), *([{"visual": r.images}] if r.images else []))
        instances.append(Instance("generate_until", {}, arguments, 0))
    started = time.perf_counter()
    replies = lm.generate_until(instances, disable_tqdm=True)
    return time.perf_counter() - started, replies


def packed(lm: HFLM, requests: Sequence[RenderedRequest], settings: dict) -> tuple[float, list]:
    engine, decoding, started = PackedEngine(lm, 8), Decoding.parse(settings), time.perf_counter()
    texts = {k: r for done in engine.generate(requests, decoding, 0) for k, r in done.items()}
    assert engine.path == "packed"
    return time.perf_counter() - started, [texts[request.key] for request in requests]


def compare(
    name: str, pair: tuple, requests: list, settings: dict, sizes: list, trial: int
) -> tuple:
    stock(pair[0], requests[:1], settings | {"max_gen_toks": 1}, 1)  # warms up
    trials = {size: stock(pair[0], requests[:trial], settings, size) for size in sizes}
    best = min(trials, key=lambda size: trials[size][0])
    slow, expected = (
        trials[best] if trial >= len(requests) else stock(pair[0], requests, settings, best)
    )
    fast, replies = packed(pair[1], requests, settings)
    same = sum(a == b for a, b in zip(expected, replies, strict=True))
    print(f"{name}: stock {slow:.1f} s at batch {best}, packed {fast:.1f} s: {slow / fast:.2f}×")
    print(f"  {same} of {len(requests)} replies are the same", flush=True)
    return fast, expected, replies


def matrix_rate(dtype: torch.dtype, device: torch.device) -> float:
    matrix, rates = torch.randn(1536, 1536, dtype=dtype, device=device), []
    for _ in range(8):
        started = time.perf_counter()
        (matrix @ matrix.T)[0, 0].item()
        rates.append(2 * 1536**3 / (time.perf_counter() - started))
    return max(rates)


def count_arithmetic(model: torch.nn.Module) -> list[float]:
    """From now on, add up the operations of linear layers, and of attention to visible tokens."""
    total, forward, config = [0.0], decoding._forward, model.config

    def linear(layer: torch.nn.Linear, inputs: tuple) -> None:
        total[0] += 2 * inputs[0].numel() * layer.out_features

    def counting(model: torch.nn.Module, pieces: list, step: object) -> torch.Tensor:
        pairs = sum(int(view.visible.sum()) for piece in pieces for view in piece.views)
        total[0] += 4 * pairs * config.hidden_size * config.num_hidden_layers
        return forward(model, pieces, step)

    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.register_forward_pre_hook(linear)
    decoding._forward = counting
    return total


def stock_and_ours(kind: type, name: str, given: argparse.Namespace) -> tuple:
    spec = ModelSpec("hf", {"pretrained": name}, device=given.device)
    ours = load_hugging_face(spec, {"dtype": given.dtype}, sees=kind is HFMultimodalLM)
    return kind(name, dtype=given.dtype, device=given.device), ours


def time_reader(given: argparse.Namespace) -> None:
    pair = stock_and_ours(HFLM, READER, given)
    folder = given.data / "reader-workload"
    lines = (folder / "questions.jsonl").read_text().splitlines()[: given.items]
    items = [json.loads(line)["id"] for line in lines]
    requests, settings = requests_of(
        pair[0],
        "captionqa",
        lambda docs: [doc for doc in docs if doc["cluster"] in items],
        data=folder,
        captions=folder / "captions.json",
    )
    operations = count_arithmetic(pair[1].model)
    seconds, *both = compare(
        f"Reader, {given.dtype}", pair, requests, settings, given.sizes, given.trial
    )
    picks = [[official_letter(reply, 5) for reply in replies] for replies in both]
    print(f"  {sum(a == b for a, b in zip(*picks, strict=True))} picks are the same")
    rate, peak = operations[0] / seconds, matrix_rate(pair[1].model.dtype, pair[1].device)
    print(f"  {rate / 1e9:.0f} GFLOP/s, {rate / peak:.0%} of a matrix multiply's {peak / 1e9:.0f}")
    if given.profile:
        with torch.profiler.profile() as profile:
            packed(pair[1], requests[:50], settings)
        print(profile.key_averages().table(sort_by="self_cpu_time_total", row_limit=6))
    if given.llama_server:
        import llama_cpp_baseline

        theirs, replies = llama_cpp_baseline.time_server(given.llama_server, pair[1], requests)
        same = sum(a == b for a, b in zip(both[1], replies, strict=True))
        print(f"llama.cpp: {theirs:.1f} s, {theirs / seconds:.2f}× packed; {same} replies the same")


def time_vision(given: argparse.Namespace) -> None:
    pair = stock_and_ours(HFMultimodalLM, VLM, given)
    for lm in pair:
        lm.processor.image_processor.do_image_splitting = False
        lm.chat_applied = True
    with tempfile.TemporaryDirectory() as root:
        write_triples(given.data / "captionqa/images", Path(root) / "dev")
        asked = requests_of(pair[0], "crai_dimensions", list, data=root)
        compare("crai_dimensions", pair, *asked, [1, 5], trial=5)
    charts = given.data / "encqa/encqa_regenerated.parquet"
    asked = requests_of(pair[0], "encqa", some_charts, data=charts)
    compare("EncQA", pair, *asked, [1, 4], trial=4)
    requests, settings = requests_of(
        pair[0], "captionqa_caption", list, data=given.data / "captionqa"
    )
    compare("Captions", pair, requests, settings | {"max_gen_toks": 256}, [3, 6], trial=6)


def some_charts(docs: list) -> list:
    """14 charts with all their questions: three have two, as in the whole set (22%)."""
    charts = list(map_reduce(docs, lambda doc: doc["cluster"]).values())
    single, double = ([own for own in charts if len(own) == count] for count in (1, 2))
    return [doc for own in single[:11] + double[:3] for doc in own]


def write_triples(photos: Path, split: Path) -> None:
    """One reference with two generated images. CRAI-Bench has five, which shares more."""
    names = {"ref/a": "coffee", "generated/a1": "chelsea", "generated/a2": "camera"}
    for name, photo in names.items():
        (split / "imgs" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(photos / f"{photo}.png", split / f"imgs/{name}.png")
    (split / "captions.tsv").write_text("id\timage_id\tcaption\na1\ta\tA cat.\na2\ta\tA man.\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", choices=["reader", "vision"])
    parser.add_argument("data", type=Path)
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--items", type=int, default=4)
    parser.add_argument("--sizes", type=int, nargs="+", default=[1, 4, 8, 16])
    parser.add_argument(
        "--trial", type=int, default=16, help="questions that choose the batch size"
    )
    parser.add_argument("--profile", action="store_true")
    parser.add_argument("--llama_server", type=Path)
    arguments = parser.parse_args()
    {"reader": time_reader, "vision": time_vision}[arguments.work](arguments)
