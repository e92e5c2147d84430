"""Measures what LoRA adapters cost: python -m benchmarks.adapters URL MODEL [NUM_ADAPTERS]

Launch MODEL with --max-loras 8, and set DISAGG_ADMIN_KEY for both commands. This loads 8 random adapters of rank 16 for
every projection, and runs the "chat" load of docs/performance.md: on the base model, and then spread over the adapters.
With 0 adapters it runs only the first, as for a server without slots. vLLM needs --enable-lora too, and
VLLM_ALLOW_RUNTIME_LORA_UPDATING=1.
"""

import asyncio
import json
import os
import random
import sys
import tempfile
import time
from pathlib import Path

import torch
from safetensors.torch import save_file

from benchmarks.streaming import complete, connect
from disagg.checkpoint.adapter import CONFIG, WEIGHTS
from disagg.checkpoint.hub import read_config
from disagg.models import parse_config
from launcher.planning.adapters import adaptable_shapes

NUM_ADAPTERS, RANK = 8, 16
PROMPT_TOKENS, ANSWER_TOKENS, NUM_CLIENTS, NUM_REQUESTS = 1024, 512, 128, 256


def write_adapter(folder, shapes):
    tensors = {}
    for name, (rows, columns) in shapes.items():
        for matrix, shape in (("A", (RANK, columns)), ("B", (rows, RANK))):
            tensors[f"base_model.model.{name}.lora_{matrix}.weight"] = (0.02 * torch.randn(shape)).bfloat16()
    save_file(tensors, folder / WEIGHTS)
    targets = sorted({name.rpartition(".")[2] for name in shapes})
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK, "target_modules": targets}
    (folder / CONFIG).write_text(json.dumps(config))


async def tokens_per_second(http, names, vocab_size):
    requests = iter(range(NUM_REQUESTS))

    async def send(number, num_tokens):
        prompt = random.choices(range(vocab_size), k=PROMPT_TOKENS)
        await complete(http, prompt, num_tokens, model=names[number % len(names)], temperature=0)

    async def client():
        for number in requests:
            await send(number, ANSWER_TOKENS)

    await asyncio.gather(*(send(number, 4) for number in range(NUM_ADAPTERS)))  # fills the slots, and compiles
    began = time.perf_counter()
    await asyncio.gather(*(client() for _ in range(NUM_CLIENTS)))
    return NUM_REQUESTS * ANSWER_TOKENS / (time.perf_counter() - began)


async def main(root, url, model, num_adapters=NUM_ADAPTERS):
    spec = parse_config(read_config(model))
    shapes, names = adaptable_shapes(spec, "bfloat16"), [f"random-{number}" for number in range(int(num_adapters))]
    async with connect(url) as http:
        http.headers["Authorization"] = f"Bearer {os.environ['DISAGG_ADMIN_KEY']}"
        for name in names:
            (root / name).mkdir()
            write_adapter(root / name, shapes)
            began, body = time.perf_counter(), {"lora_name": name, "lora_path": str(root / name)}
            async with http.post("/v1/load_lora_adapter", json=body) as reply:
                if not reply.ok:
                    sys.exit(await reply.text())
            seconds = time.perf_counter() - began
        base = await tokens_per_second(http, [None], spec.vocab_size)
        print(f"The base model: {base:.0f} tokens/s.", flush=True)
        if names:
            adapted = await tokens_per_second(http, names, spec.vocab_size)
            print(f"The adapters: {adapted:.0f} tokens/s ({adapted / base:.1%}). The last loaded in {seconds:.2f} s.")
        for name in names:
            await http.post("/v1/unload_lora_adapter", json={"lora_name": name})


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(main(Path(folder), *sys.argv[1:]))
