"""Published configs, cut to a few layers, against transformers through the hand-off.

PUBLISHED_CONFIGS names a folder that has a folder for each model, with its config.json. A tensors.txt beside it may
list the published tensors' names, with N for each number. With -s, the test prints what it cut from each config.
"""

import gc
import os
import re
import shutil
from pathlib import Path

import pytest
import torch
from safetensors import safe_open

from disagg.checkpoint.hub import read_config
from disagg.models import parse_config
from disagg.models.base import UnsupportedModel
from tests.local_stack import local_stack, random_prompt
from tests.published_models import cut_config, identity, text_part, write_checkpoints
from tests.tiny_models import reference_logprobs, reference_model

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]
ROOT = os.environ.get("PUBLISHED_CONFIGS")
FOLDERS = sorted(path.parent for path in Path(ROOT).glob("*/config.json")) if ROOT else []
SHORT_PROMPT = 150  # tokens; past the windows of 128, and DeepSeek-V4's first entry of that many
passed = {}  # the folder in which each cut config has passed


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_a_short_prompt(folder, tmp_path):
    compare_with_transformers(folder, tmp_path, SHORT_PROMPT)


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_a_prompt_longer_than_the_window_or_the_indexers_picks(folder, tmp_path):
    config = read_config(str(folder))
    text = text_part(config)
    tokens_per_pick = 4 if "compress_ratios" in text else 1
    length = max(supported(config).window, text.get("index_topk", 0) * tokens_per_pick) + 60
    if length < 2 * SHORT_PROMPT:
        pytest.skip("the short prompt covers it")
    compare_with_transformers(folder, tmp_path, length)


def supported(config):
    try:
        return parse_config(config)
    except UnsupportedModel as reason:
        pytest.skip(f"the built-in engine cannot run it: {reason}")


def compare_with_transformers(folder, tmp_path, length):
    torch.set_num_threads(1)  # ranks are threads of this process
    supported(read_config(str(folder)))
    config, cuts = cut_config(read_config(str(folder)))
    listed = listed_names(folder)
    key = (identity(config), length, bool(listed))
    if key in passed:
        pytest.skip(f"once cut, it is the same as {passed[key]}")
    prompt = random_prompt(length)
    try:
        published, twin = write_checkpoints(config, tmp_path, separate_experts=any("experts.N" in x for x in listed))
        with safe_open(published / "model.safetensors", "pt") as file:
            written = {re.sub(r"\.\d+\.", ".N.", name) for name in file.keys()}  # noqa: SIM118 (it is no dict)
        assert listed <= written
        sizes = dict(max_model_len=length + 16, max_num_batched_tokens=512, kv_cache_bytes=512 << 20)
        text_only = parse_config(read_config(str(published))).without_vision()  # as the plan finds no tower in it
        with local_stack(published, router=dict(max_model_len=length + 16), config=text_only, **sizes) as stack:
            answer = stack.complete(prompt, max_tokens=3, logprobs=0)
        del stack
        gc.unfreeze()
        gc.collect()
        expected = reference_logprobs(twin, prompt, answer["token_ids"])
    finally:
        reference_model.cache_clear()
        shutil.rmtree(tmp_path)
    chosen = expected.gather(1, torch.tensor(answer["token_ids"])[:, None])[:, 0]
    error = (chosen - torch.tensor(answer["logprobs"]["token_logprobs"])).abs().max()
    described = ", ".join(f"{name} {real} -> {cut}" for name, (real, cut) in cuts.items())
    print(f"\n{folder.name}: {length} tokens, logprob error {error:.1e}; {described}")
    assert (expected.amax(1) - chosen).max() < 1e-3, "a token is not transformers' greedy one"
    assert error < 1e-3
    assert chosen.max() < -0.1, "the model is so sure of a token that its logprob would hide an error"
    passed[key] = folder.name


def listed_names(folder):
    """Those of the language model's tensors that tensors.txt lists."""
    path = folder / "tensors.txt"
    names = [line.split()[0] for line in path.read_text().splitlines()] if path.exists() else []
    return {re.sub(r"\.\d+\.", ".N.", name) for name in names if not re.match(r"#|vision_|multi_modal_", name)}
