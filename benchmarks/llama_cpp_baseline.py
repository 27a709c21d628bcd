"""The reader's requests through llama.cpp's server, with its prompt cache. Needs `gguf`."""

import json
import socket
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import gguf
import requests
import torch


def write_gguf(lm: object, path: Path) -> None:
    """A Llama checkpoint with a byte-level BPE tokenizer, at 16 bits."""
    config, tokenizer = lm.model.config, lm.tokenizer
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(range(config.vocab_size)))
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_token_merges([" ".join(merge) for merge in merges])
    writer.add_eos_token_id(tokenizer.eos_token_id)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in lm.model.state_dict().items():
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates neighbours, not halves
            weight = (
                weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
            )
        stored = weight.to(torch.float16 if weight.ndim > 1 else torch.float32).cpu().numpy()
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def time_server(program: Path, lm: object, asked: list) -> tuple[float, list[str]]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url, prompts = f"http://127.0.0.1:{port}", [lm.tok_encode(r.context) for r in asked]
    with tempfile.TemporaryDirectory() as folder:
        write_gguf(lm, Path(folder) / "model.gguf")
        line = [program, "-m", f"{folder}/model.gguf", "--host", "127.0.0.1", "--port", str(port)]
        line += ["-t", str(torch.get_num_threads()), "-c", "2048", "-np", "1"]
        with subprocess.Popen(line, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
            try:
                for _ in range(120):
                    with suppress(requests.ConnectionError):
                        if requests.get(f"{url}/health", timeout=5).ok:
                            break
                    time.sleep(0.5)
                started, replies = time.perf_counter(), {}
                settings = {"n_predict": 4, "temperature": 0, "cache_prompt": True}
                # Sorted, each prompt shares the most with the one in the cache.
                for index in sorted(range(len(prompts)), key=prompts.__getitem__):
                    body = {"prompt": prompts[index], **settings}
                    replies[index] = requests.post(
                        f"{url}/completion", json=body, timeout=60
                    ).json()
                seconds = time.perf_counter() - started
            finally:
                server.kill()
    computed = sum(reply["timings"]["prompt_n"] for reply in replies.values())
    print(f"llama.cpp computed {computed} of {sum(map(len, prompts))} prompt tokens")
    return seconds, [replies[index]["content"] for index in range(len(prompts))]
