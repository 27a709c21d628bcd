"""The packed path against its peers, with the same model, dtype and cores.

    python perf/speed.py reader DATA [--dtype bfloat16] [--vllm PYTHON]
    python perf/speed.py claims DATA [--vllm PYTHON]
    python perf/speed.py lists DATA --items 16 [--vllm PYTHON] [--reader NAME]
    python perf/speed.py families DATA
    python perf/speed.py captions DATA
    python perf/speed.py vision DATA

DATA holds `reader-workload`, `captionqa` and `encqa`. Loading is not timed. The stock path is the
harness's own `generate_until`, at the batch size that was fastest in a trial.
"""

import argparse
import json
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import torch
import transformers
from more_itertools import map_reduce
from PIL import Image
from smoke import choose_size
from timing import Timed, Work, in_turns, load
from vllm_baseline import Job, vllm_ready

from tellback.models.packed import device
from tellback.models.packed.tree import PrefixTree
from tellback.utils.files.given import save_rows_to_cache

READER, VLM = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolVLM-256M-Instruct"
LIST_TOKENS = choose_size(256, 8)  # so small a reader often never ends a list
CAPTION_TOKENS = choose_size(1024, 4)
MATRIX = (choose_size(1024, 8), 576, 3072)
# About the reader's size, with each family's own mix of layers.
SIZE = {"hidden_size": choose_size(576, 36), "intermediate_size": choose_size(1536, 32)}
SIZE |= {"head_dim": choose_size(64, 8)}
SIZE |= {"num_attention_heads": 9, "num_key_value_heads": 3}
FAMILIES = {
    "gemma3_text": {
        "num_hidden_layers": choose_size(30, 1),
        "sliding_window": 128,
        "query_pre_attn_scalar": 64,
    },
    "qwen3_5_text": {
        "num_hidden_layers": choose_size(20, 4),
        "linear_num_key_heads": 8,
        "linear_num_value_heads": 8,
    },
}


def show(name: str, timed: Mapping[str, Timed]) -> None:
    seconds, replies = timed["packed"]
    print(f"{name}: packed {seconds:.1f} s, with {len(set(replies))} different replies")
    for peer, (theirs, said) in timed.items():
        if peer != "packed":
            same = sum(a == b for a, b in zip(replies, said, strict=True))
            print(
                f"  {peer} {theirs:.1f} s: {theirs / seconds:.2f}×; {same} of {len(said)} the same"
            )


def against_stock(name: str, work: Work, sizes: Sequence[int], trial: int, repeats: int) -> Timed:
    timed = in_turns({"packed": work.packed(), "stock": work.best_stock(sizes, trial)}, repeats)
    show(name, timed)
    return timed["packed"]


@torch.inference_mode()
def matrix_multiply(dtype: torch.dtype) -> Timed:
    """The median time of the fastest of torch's kernels for a CPU."""
    rows, plain = torch.randn(MATRIX[:2], dtype=dtype), torch.nn.Linear(*MATRIX[1:], dtype=dtype)
    kernels = [plain, device.OneDnnLinear(plain)]
    kernels += [device.MklLinear(plain)] if dtype == torch.float32 else []
    seconds = [[] for _ in kernels]
    for _ in range(40):
        for kernel, times in zip(kernels, seconds, strict=True):
            started = time.perf_counter()
            kernel(rows)
            times.append(time.perf_counter() - started)
    return min(map(statistics.median, seconds)), []


def arithmetic(work: Work, replies: Sequence) -> int:
    """The operations that cannot be shared or skipped: those of the linear layers, and of
    attention to visible tokens."""
    model, prompts = work.lm.model, [work.lm.tok_encode(r.context) for r in work.requests]
    layer, tree = model.model.layers[0], PrefixTree(prompts)
    whole = sum(weight.numel() for weight in layer.parameters() if weight.dim() == 2)
    of_keys, width = 2 * layer.self_attn.k_proj.weight.numel(), model.config.hidden_size
    fed = [asked + at for asked, said in (r.tokens for r in replies) for at in range(1, said)]
    seen, wanted = [*(tree.depth + 1).tolist(), *fed], [*map(len, prompts), *fed]
    early = (len(model.model.layers) - 1) * (len(seen) * whole + 2 * width * sum(seen))
    last = len(seen) * of_keys + len(wanted) * (whole - of_keys) + 2 * width * sum(wanted)
    return 2 * (early + last + len(wanted) * model.lm_head.weight.numel())


def questions(name: str | Path, given: argparse.Namespace) -> Work:
    folder = given.data / "reader-workload"
    lines = (folder / "questions.jsonl").read_text().splitlines()[: given.items]
    items = [json.loads(line)["id"] for line in lines]
    return Work.of(
        load(name, given.dtype, given.device),
        "captionqa",
        lambda docs: [doc for doc in docs if doc["cluster"] in items],
        data=folder,
        captions=folder / "captions.json",
    )


def claims(name: str | Path, given: argparse.Namespace) -> Work:
    """Each question with its answer stands for a claim. Only its length matters here."""
    folder, task = given.data / "reader-workload", {"claims": "claims", "lists": "claims_list"}
    lines = (folder / "questions.jsonl").read_text().splitlines()[: given.items]
    rows = [
        {"id": row["id"], "claims": [f"{q['question']} {q['answer']}" for q in row["questions"]]}
        for row in map(json.loads, lines)
    ]
    lm, files = load(name, given.dtype, given.device), {"captions": folder / "captions.json"}
    work = Work.of(lm, task[given.work], data=save_rows_to_cache(rows), **files)
    return work.but(max_gen_toks=LIST_TOKENS) if given.work == "lists" else work


def time_reader(given: argparse.Namespace) -> None:
    work = (questions if given.work == "reader" else claims)(given.reader, given)
    ways: dict[str, Callable[[], Timed]] = {"packed": work.packed()}
    if given.work == "lists":
        ways["packed without drafts"] = work.packed(drafts=0)
    if given.device == "cpu":
        ways["matrix"] = partial(matrix_multiply, work.lm.model.dtype)
    with ExitStack() as stack:
        if given.vllm:
            engine = {
                "model": given.reader,
                "dtype": given.dtype,
                "max_model_len": 2048,
            } | given.vllm_args
            prompts = [work.lm.tok_encode(request.context) for request in work.requests]
            job = Job(engine, prompts, work.settings["max_gen_toks"])
            ways["vLLM"] = stack.enter_context(vllm_ready(job, given.vllm, given.vllm_preload))
        if given.sizes:
            ways["stock"] = work.best_stock(given.sizes, given.trial)
        timed = in_turns(ways, given.repeats)
    matrix = timed.pop("matrix", None)
    is_emulated = device.is_16_bit_emulated(work.lm.model.lm_head.weight)
    show(f"{given.work.title()}, {given.dtype}, {'not ' * is_emulated}native", timed)
    if matrix:
        rate = arithmetic(work, timed["packed"][1]) / timed["packed"][0] / 1e9
        peak = 2 * torch.Size(MATRIX).numel() / matrix[0] / 1e9
        print(f"  {rate:.0f} GFLOP/s, {rate / peak:.0%} of the best matrix multiply's {peak:.0f}")
    if given.profile:
        with torch.profiler.profile() as profile:
            ways["packed"]()
        print(profile.key_averages().table(sort_by="self_cpu_time_total", row_limit=12))


def time_families(given: argparse.Namespace) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(given.reader)
    ids = {f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in ("eos", "pad")}
    common = SIZE | ids | {"vocab_size": len(tokenizer), "tie_word_embeddings": False}
    for family, sizes in FAMILIES.items():
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(family, **common | sizes)
        with tempfile.TemporaryDirectory() as folder:
            transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
            tokenizer.save_pretrained(folder)
            work = questions(folder, given).first(choose_size(None, 4))
            name = f"Random {family}, {work.lm.model.num_parameters() / 1e6:.0f}M"
            against_stock(name, work, given.sizes, given.trial, given.repeats)


def unsplit_vlm(given: argparse.Namespace) -> object:
    lm = load(given.vlm, given.dtype, given.device, sees=True)
    lm.processor.image_processor.do_image_splitting = False
    return lm


def time_captions(given: argparse.Namespace) -> None:
    """Each photograph whole and in three crops, with room for each caption to end by itself."""
    with tempfile.TemporaryDirectory() as root:
        rows = []
        for photo in sorted((given.data / "captionqa/images").iterdir()):
            width, height = (image := Image.open(photo)).size
            halves = [(0, 0, width // 2, height), (width // 2, 0, width, height)]
            for box in [None, *halves, (0, height // 2, width, height)]:
                image.crop(box).save(Path(root, name := f"{len(rows)}.png"))
                asked = {"question": "Which?", "choices": ["one", "other"], "answer": "one"}
                rows.append({"id": f"nat_{len(rows)}", "images": [name], "questions": [asked]})
        Path(root, "questions.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        work = Work.of(unsplit_vlm(given), "captionqa_caption", data=root)
        work = work.but(max_gen_toks=CAPTION_TOKENS)
        _, replies = against_stock("Captions", work, given.sizes, len(rows), given.repeats)
    lengths = sorted(reply.tokens[1] for reply in replies)
    print(f"  They have {lengths[0]} to {lengths[-1]} tokens, and {sum(lengths)} in all.")


def time_vision(given: argparse.Namespace) -> None:
    lm = unsplit_vlm(given)
    with tempfile.TemporaryDirectory() as root:
        write_triples(given.data / "captionqa/images", Path(root) / "dev")
        work = Work.of(lm, "crai_dimensions", data=root)
        against_stock("crai_dimensions", work, [1, 5], 5, given.repeats)
    work = Work.of(lm, "encqa", some_charts, data=given.data / "encqa/encqa_regenerated.parquet")
    against_stock("EncQA", work, [1, 4], 4, given.repeats)


def some_charts(docs: list) -> list:
    """14 charts with all their questions: three have two, as in the whole set (22%)."""
    charts = list(map_reduce(docs, lambda doc: doc["cluster"]).values())
    single, double = ([chart for chart in charts if len(chart) == count] for count in (1, 2))
    return [doc for chart in single[:11] + double[:3] for doc in chart]


def write_triples(photos: Path, split: Path) -> None:
    """One reference with two generated images. CRAI-Bench has five, which shares more."""
    names = {"ref/a": "coffee", "generated/a1": "chelsea", "generated/a2": "camera"}
    for name, photo in names.items():
        (split / "imgs" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(photos / f"{photo}.png", split / f"imgs/{name}.png")
    (split / "captions.tsv").write_text("id\timage_id\tcaption\na1\ta\tA cat.\na2\ta\tA man.\n")


if __name__ == "__main__":
    works = dict.fromkeys(("reader", "claims", "lists"), time_reader) | {"families": time_families}
    works |= {"captions": time_captions, "vision": time_vision}
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("work", choices=works)
    add("data", type=Path)
    add("--reader", default=READER)
    add("--vlm", default=VLM, help="a model of the SmolVLM family")
    add("--dtype", default="float32")
    add("--device", default="cpu")
    add("--repeats", type=int, default=3)
    add("--items", type=int, default=4, help="captions that the reader reads")
    add("--sizes", type=int, nargs="*", default=[1, 4, 8, 16], help="stock batch sizes to try")
    add("--trial", type=int, default=16, help="questions that choose the batch size")
    add("--profile", action="store_true")
    add("--vllm", metavar="PYTHON", help="a Python that has vLLM")
    add("--vllm_args", type=json.loads, default={}, help="more arguments for its engine, as JSON")
    add("--vllm_preload", help="libraries to preload into it, such as tcmalloc")
    arguments = parser.parse_args()
    works[arguments.work](arguments)
