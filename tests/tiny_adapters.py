"""LoRA adapters with seeded random weights, which peft writes, and peft's answers with them."""

from unittest.mock import patch

import peft
import torch

from tests.answers import together
from tests.tiny_models import reference_model

PROJECTIONS = (
    *("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"),
    *("q_a_proj", "q_b_proj", "kv_a_proj_with_mqa"),
    *("in_proj_qkvz", "in_proj_ba", "in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "out_proj"),
)
UNEVEN = dict(rank_pattern={"q_proj": 3, r"1\.mlp\.down_proj": 16}, alpha_pattern={"v_proj": 20, r"0\..*o_proj": 1})


def make_adapter(model_folder, folder, seed=0, targets=PROJECTIONS, **options):
    """Saves an adapter for those of `targets` that the model has. Returns peft's model with it."""
    model = reference_model.__wrapped__(model_folder)
    linears = [name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)]
    names = [name for name in linears if name.rpartition(".")[2] in targets and ".indexer." not in name]
    config = peft.LoraConfig(**dict(r=8, lora_alpha=6, target_modules="|".join(names)) | options)
    with patch.object(model.config, "model_type", ""):  # or peft would take an MLP's names for the routed experts'
        adapted = peft.get_peft_model(model, config).eval()
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in adapted.named_parameters():
        if ".lora_" in name:
            parameter.data.normal_(0, 0.6 * parameter.shape[-1] ** -0.5, generator=generator)
    adapted.save_pretrained(folder, save_embedding_layers=False)
    return adapted


@torch.inference_mode()
def assert_greedy_like_peft(client, references, prompts, tolerance=1e-3):
    """Asks all models for all prompts at once. `references` has a transformers or peft model for each name."""
    cases = [(name, prompt) for prompt in prompts for name in references]
    choices = together(lambda case: client.complete(case[1], model=case[0], logprobs=0), cases)
    for (name, prompt), choice in zip(cases, choices, strict=True):
        answer = choice["token_ids"]
        expected = references[name](torch.tensor([prompt + answer[:-1]])).logits[0, -len(answer) :].log_softmax(-1)
        chosen = expected[range(len(answer)), answer]
        assert (expected.amax(1) - chosen).max() < tolerance, name
        assert (chosen - torch.tensor(choice["logprobs"]["token_logprobs"])).abs().max() < tolerance, name
    totals = sorted(sum(choice["logprobs"]["token_logprobs"]) for choice in choices[-len(references) :])
    assert torch.tensor(totals).diff().min() > tolerance, "two models answer alike, so this proves little"
