"""The router's sizes, pixels and prompts for images, against transformers' own processors and templates."""

import json
import random
import shutil

import numpy as np
import pytest
from PIL import Image
from transformers import AutoTokenizer, Idefics3Processor

from disagg.checkpoint.hub import download
from disagg.router.apis.images import processors
from disagg.router.apis.text.tokenizer import ModelTokenizer
from tests.local_stack import local_stack
from tests.tiny_vision import SLOT, TEMPLATE, VOCAB, Idefics3ImageProcessorPil, chat, picture, user

SIZES = [(1, 1), (1, 900), (3000, 2), (640, 480), (511, 513), (1170, 2532), (2049, 1025), (48, 25)]


@pytest.mark.parametrize("settings", [{}, {"size": {"longest_edge": 70}}, {"do_image_splitting": False}], ids=str)
def test_smolvlms_tiles_are_its_processors(tiny_vision, tmp_path, settings):
    folder = shutil.copytree(tiny_vision("smolvlm"), tmp_path / "model")
    theirs = Idefics3ImageProcessorPil.from_pretrained(folder, **settings)
    theirs.save_pretrained(folder)
    ours = ModelTokenizer(folder, VOCAB, False).images
    for size in SIZES:
        tiles = ours.tiles(picture(*size), ours.layout(size, 2048))
        pixels = np.frombuffer(b"".join(tiles), np.uint8).reshape(-1, 24, 24, 3) * ours.scale + ours.offset
        expected = theirs(picture(*size), return_tensors="np").pixel_values[0].transpose(0, 2, 3, 1)
        np.testing.assert_allclose(pixels, expected, atol=1e-5)


@pytest.mark.parametrize("max_model_len", [2, 40, 2048])
def test_a_qwen_image_of_any_shape_fits_the_context(tiny_vision, max_model_len):
    processor = ModelTokenizer(tiny_vision("qwen3.5-moe"), VOCAB, False).images
    for size in (*SIZES, (60_000, 1), (9000, 8000)):
        layout = processor.layout(size, max_model_len)
        assert 0 < layout.tile_tokens == layout.tile[0] * layout.tile[1] / 8**2 < max_model_len


@pytest.mark.parametrize("resample", [Image.Resampling.BICUBIC, Image.Resampling.LANCZOS])
@pytest.mark.parametrize("size", [(1920, 1080), (1440, 900), (288, 3000)])
def test_resizing_in_strips_gives_pillows_pixels(size, resample):
    image = Image.frombytes("RGB", size, random.Random(0).randbytes(3 * size[0] * size[1]))
    target = (size[0], round(size[1] / 32) * 32)
    assert processors._resize(image, target, resample).tobytes() == image.resize(target, resample).tobytes()


def test_a_processors_own_template_that_takes_only_parts(tiny_vision, tmp_path):
    """Older checkpoints keep it in chat_template.json."""
    folder = shutil.copytree(tiny_vision("smolvlm"), tmp_path / "model")
    (folder / "chat_template.jinja").unlink()
    template = TEMPLATE.replace("m.content is string", "false").replace("IMAGE", "<image>")
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    messages = [user("Be brief.", role="system"), user(picture(9, 9))]
    with local_stack(folder, {"colocated-0": {}}) as stack:
        prompt = chat(stack, messages, max_tokens=1)["prompt"]
    assert "system: Be brief." in AutoTokenizer.from_pretrained(folder).decode(prompt) and SLOT in prompt


@pytest.mark.slow
def test_real_smolvlms_prompt_is_its_processors():
    folder = download("HuggingFaceTB/SmolVLM-256M-Instruct", weights=False)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    theirs = Idefics3Processor(Idefics3ImageProcessorPil.from_pretrained(folder), tokenizer, 64)
    parts = [picture(800, 200), "What is it?\n", Image.new("RGB", (300, 400))]
    content = [{"type": "text", "text": part} if isinstance(part, str) else {"type": "image"} for part in parts]
    text = tokenizer.apply_chat_template(
        [{"role": "user", "content": content}], tokenize=False, add_generation_prompt=True
    )
    with local_stack(folder, {"colocated-0": dict(dummy_weights=True)}) as stack:
        tokens = stack.post("/tokenize", messages=[user(*parts)]).json()["tokens"]
    assert tokens == theirs([parts[::2]], text).input_ids[0]
