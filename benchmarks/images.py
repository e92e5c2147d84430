"""Measures the first two tokens of a prompt with one screenshot, and the vision tower alone.

    python -m benchmarks.images write DIR        Qwen3.5-9B's shape with no weights, for --load-format dummy
    python -m benchmarks.images disagg URL       prefill-0 alone, and then the hand-off
    python -m benchmarks.images other URL        any other server, such as vLLM
    python -m benchmarks.images tower            its time and its memory, beside the plan's estimate

Every request has a new 1920 x 1080 PNG, so no cache helps.
"""

import base64
import io
import json
import random
import statistics
import sys
import time
from dataclasses import replace
from functools import cache
from pathlib import Path

import requests
from PIL import Image, ImageDraw

WARM_UP, ROUNDS = 2, 31  # decoding the file varies by several milliseconds, more than the hand-off takes
VOCAB = 248320
SPECIAL = {
    248045: "<|im_start|>", 248046: "<|im_end|>", 248053: "<|vision_start|>", 248054: "<|vision_end|>",
    248056: "<|image_pad|>", 248057: "<|video_pad|>",
}  # fmt: skip
TEXT = dict(
    model_type="qwen3_5_text", hidden_size=4096, intermediate_size=12288, num_hidden_layers=32, num_attention_heads=16,
    num_key_value_heads=4, head_dim=256, vocab_size=VOCAB, max_position_embeddings=262144, linear_conv_kernel_dim=4,
    linear_num_key_heads=16, linear_num_value_heads=32, linear_key_head_dim=128, linear_value_head_dim=128,
    layer_types=(["linear_attention"] * 3 + ["full_attention"]) * 8, eos_token_id=248046, dtype="bfloat16",
    rope_parameters=dict(
        rope_type="default", rope_theta=1e7, partial_rotary_factor=0.25, mrope_section=[11, 11, 10],
        mrope_interleaved=True,
    ),
)  # fmt: skip
VISION = dict(
    depth=27, hidden_size=1152, intermediate_size=4304, num_heads=16, patch_size=16, spatial_merge_size=2,
    temporal_patch_size=2, num_position_embeddings=2304, out_hidden_size=4096, deepstack_visual_indexes=[],
)  # fmt: skip
CONFIG = dict(
    architectures=["Qwen3_5ForConditionalGeneration"], model_type="qwen3_5", text_config=TEXT, vision_config=VISION,
    image_token_id=248056, video_token_id=248057, vision_start_token_id=248053, vision_end_token_id=248054,
    tie_word_embeddings=False, dtype="bfloat16",
)  # fmt: skip
PROCESSOR = dict(
    size=dict(shortest_edge=1 << 16, longest_edge=1 << 24), patch_size=16, temporal_patch_size=2, merge_size=2,
    image_mean=[0.5] * 3, image_std=[0.5] * 3, processor_class="Qwen3VLProcessor",
)  # fmt: skip
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }} {% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{% if part.type == 'text' %}{{ part.text }}"
    "{% else %}<|vision_start|><|image_pad|><|vision_end|>{% endif %}{% endfor %}{% endif %}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant{% endif %}"
)


def write(folder):
    from tokenizers import Tokenizer, models, pre_tokenizers

    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer = Tokenizer(models.WordLevel({SPECIAL.get(id, f"t{id}"): id for id in range(VOCAB)}, unk_token="t2"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(list(SPECIAL.values()))
    tokenizer.save(str(folder / "tokenizer.json"))
    for name, content in {
        "config": CONFIG,
        "tokenizer_config": dict(
            tokenizer_class="PreTrainedTokenizerFast", eos_token="<|im_end|>", chat_template=TEMPLATE
        ),
        "preprocessor_config": PROCESSOR | dict(image_processor_type="Qwen2VLImageProcessorFast"),
        "video_preprocessor_config": PROCESSOR | dict(video_processor_type="Qwen3VLVideoProcessor"),
    }.items():
        (folder / f"{name}.json").write_text(json.dumps(content, indent=1))


@cache
def background():
    """Lines of text on coloured panes. Drawing them takes longer than a request."""
    image = Image.new("RGB", (1920, 1080), "white")
    draw = ImageDraw.Draw(image)
    for left in range(0, 1920, 640):
        draw.rectangle((left, 0, left + 630, 1080), tuple(random.choices(range(200, 256), k=3)))
        for top in range(0, 1080, 24):
            draw.text((left + 8, top), random.randbytes(30).hex(), "black", font_size=16)
    return image


def screenshot():
    """A data URL of an image that no cache has seen."""
    image = background().copy()
    ImageDraw.Draw(image).text((8, 12), random.randbytes(30).hex(), "red", font_size=16)
    file = io.BytesIO()
    image.save(file, "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def time_tokens(http, url, model, route):
    content = [{"type": "image_url", "image_url": {"url": screenshot()}}, {"type": "text", "text": "t5 t6 t7"}]
    body = dict(model=model, messages=[{"role": "user", "content": content}], max_tokens=3, temperature=0)
    body |= dict(ignore_eos=True, stream=True, return_token_ids=True)
    headers = {"X-Disagg-Route": route} if route else {}
    request = http.prepare_request(requests.Request("POST", f"{url}/v1/chat/completions", headers, json=body))
    began = time.perf_counter()
    reply = http.send(request, stream=True)
    reply.raise_for_status()
    lines = [(1e3 * (time.perf_counter() - began), line) for line in reply.iter_lines(None) if b"{" in line]
    choices = [(ms, choice) for ms, line in lines for choice in json.loads(line[6:])["choices"]]
    times = [ms for ms, choice in choices for _ in choice.get("token_ids") or ()]
    return times[:2]


def measure(url, routes):
    """Prints and returns the median milliseconds to the first and the second token, for each route."""
    http = requests.Session()
    model = http.get(f"{url}/v1/models").json()["data"][0]["id"]
    rounds = [[time_tokens(http, url, model, route) for route in routes] for _ in range(WARM_UP + ROUNDS)][WARM_UP:]
    medians = [[statistics.median(each) for each in zip(*runs, strict=True)] for runs in zip(*rounds, strict=True)]
    for route, (first, second) in zip(routes, medians, strict=True):
        print(json.dumps({"route": route, "first_ms": round(first, 2), "second_ms": round(second, 2)}))
    return medians


def disagg(url):
    (_, alone), (_, handoff) = measure(url, ["prefill-0", "handoff"])
    print(json.dumps({"handoff_adds_ms": round(handoff - alone, 2)}))


def other(url):
    measure(url, [None])


def tower():
    import torch

    from disagg.checkpoint.loader import DummyLoader
    from disagg.images import Image as PromptImage
    from disagg.kernels import kernels_for
    from disagg.layers.context import Communicator
    from disagg.models import parse_config
    from disagg.runner.vision.encoder import ImageEncoder
    from disagg.scheduler.plan import Encode, ImagePlan
    from launcher.planning.model import ANY_SETTINGS

    device = torch.device("cuda")
    config = parse_config(CONFIG | {"text_config": TEXT | dict(num_hidden_layers=1, vocab_size=256)})
    settings = replace(ANY_SETTINGS, device="cuda", dtype="bfloat16", max_model_len=32768)
    model = config.build(settings, Communicator(), Communicator())
    with torch.inference_mode():
        model.load(DummyLoader(device), kernels_for(device))
        encoder = ImageEncoder(model, config.vision, device)
        encoder.warm_up()
        for height, width in ((1088, 1920), (1088, 1920), (736, 1280), (4096, 4096)):
            image = PromptImage(0, height * width // 32**2, b"", height, width)
            plan = ImagePlan((Encode(b"", image, VISION["depth"], (random.randbytes(image.num_bytes),)),), (), {}, 0)
            torch.cuda.synchronize()
            torch.cuda.reset_peak_memory_stats()
            before, began = torch.cuda.memory_allocated(), time.perf_counter()
            list(encoder.run(plan))
            launched = time.perf_counter()
            assert encoder.embeddings[b""].isfinite().all()  # this waits for the GPU
            figures = dict(
                tokens=image.num_tokens, launch_ms=1e3 * (launched - began), ms=1e3 * (time.perf_counter() - began)
            )
            figures["peak_mib"] = (torch.cuda.max_memory_allocated() - before) >> 20
            figures["planned_mib"] = config.image_working_bytes(settings) >> 20
            print(json.dumps({name: round(value, 1) for name, value in figures.items()}))


if __name__ == "__main__":
    {each.__name__: each for each in (write, disagg, other, tower)}[sys.argv[1]](*sys.argv[2:])
