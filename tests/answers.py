"""Judges a deployment's answers by transformers'."""

from concurrent.futures import ThreadPoolExecutor

import torch

from tests.tiny_models import reference_logprobs


def together(function, items):
    with ThreadPoolExecutor(len(items)) as pool:
        return list(pool.map(function, items))


def logprob_errors(client, folder, prompts, **options):
    """Asks for all prompts at once. Gives each token's logprob error, and how far it is from the best token's."""
    errors, regrets = [], []
    choices = together(lambda prompt: client.complete(prompt, logprobs=0, **options), prompts)
    for prompt, choice in zip(prompts, choices, strict=True):
        expected = reference_logprobs(folder, prompt, choice["token_ids"])
        chosen = expected.gather(1, torch.tensor(choice["token_ids"])[:, None])[:, 0]
        errors.append((chosen - torch.tensor(choice["logprobs"]["token_logprobs"])).abs())
        regrets.append(expected.amax(1) - chosen)
    return torch.cat(errors), torch.cat(regrets)


def assert_greedy_like_transformers(client, folder, prompts, **options):
    errors, regrets = logprob_errors(client, folder, prompts, **options)
    assert regrets.max() == 0, "a token is not transformers' greedy one"
    assert errors.max() < 1e-3
