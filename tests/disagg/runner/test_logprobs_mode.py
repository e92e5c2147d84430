import pytest
import torch
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from disagg.runner.sampler import LOWEST_LOGPROB
from tests.answers import together
from tests.local_stack import local_stack, random_prompt
from tests.tiny_models import reference_model

PROMPT = random_prompt(30)
SAMPLING = dict(temperature=0.7, top_k=40, min_p=0.02, top_p=0.8, repetition_penalty=1.3, seed=1, logprobs=20)
PROCESSORS = [
    RepetitionPenaltyLogitsProcessor(1.3),
    TemperatureLogitsWarper(0.7),
    TopKLogitsWarper(40),
    MinPLogitsWarper(0.02),
    TopPLogitsWarper(0.8),
]


@torch.no_grad()
def expected_values(folder, answer, mode):
    token_ids = torch.tensor([PROMPT + answer])
    rows = []
    for end, logits in enumerate(reference_model(folder)(token_ids).logits[0, len(PROMPT) - 1 : -1], len(PROMPT)):
        scores = logits[None]
        for process in PROCESSORS if mode.startswith("processed") else ():
            scores = process(token_ids[:, :end], scores)
        rows.append(scores[0] if mode.endswith("_logits") else scores[0].log_softmax(0))
    return torch.stack(rows).clamp(min=LOWEST_LOGPROB)


def test_each_mode_matches_transformers_in_one_batch_and_the_deployment_sets_the_default(tiny):
    modes = [None, "raw_logprobs", "raw_logits", "processed_logits"]
    with local_stack(tiny("llama"), router={"logprobs_mode": "processed_logprobs"}, speculate="ngram") as stack:
        options = SAMPLING | {"return_tokens_as_token_ids": True}
        choices = together(lambda mode: stack.complete(PROMPT, logprobs_mode=mode, **options), modes)
        assert stack.post(prompt=PROMPT, logprobs_mode="cooked").status_code == 400
    for mode, choice in zip(modes, choices, strict=True):
        answer = choice["token_ids"]
        assert answer == choices[0]["token_ids"]
        expected = expected_values(tiny("llama"), answer, mode or "processed_logprobs")
        for row, top in zip(expected, choice["logprobs"]["top_logprobs"], strict=True):
            token_ids = [int(name.removeprefix("token_id:")) for name in top]
            assert list(top.values()) == pytest.approx(row[token_ids].tolist(), abs=2e-3)
    assert any(LOWEST_LOGPROB in top.values() for top in choices[0]["logprobs"]["top_logprobs"])
