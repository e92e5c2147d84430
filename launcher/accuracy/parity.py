"""Compares each prefill-decode pair with its decode instance working alone."""

import asyncio
import math
from collections.abc import Callable
from dataclasses import asdict
from itertools import product
from uuid import uuid4

from launcher.accuracy.copy_prompts import NEW_TOKENS, copy_prompts
from launcher.accuracy.divergence import Step, Tolerance, compare, tolerance_for
from launcher.accuracy.outcome import Outcome
from launcher.accuracy.transfer_proof import prove_transfer
from launcher.measuring.client import ROUTE, Client, RequestFailed
from launcher.measuring.output import progress
from launcher.measuring.status import Interval, Status, settled_status
from topology.errors import Refused

TOP_LOGPROBS = 10
SHORTEST_CONTEXT = 2 * NEW_TOKENS
Continuation = list[Step] | RequestFailed


async def check_parity(client: Client, status: Status, tolerance_factor: float, outcome: Outcome) -> None:
    prompts = await _prompts(client, status)
    kv_dtypes = [instance.kv_cache_dtype for instance in status.instances]
    tolerance = tolerance_for(status.dtype, kv_dtypes).times(tolerance_factor)
    senders, receivers = _routes(status, "prefill"), _routes(status, "decode")
    outcome.details.update(tolerance=asdict(tolerance), pairs=[])
    with progress("parity", len(prompts) * len(receivers) * (len(senders) + 1)) as advance:

        async def run(route: str) -> list[Continuation]:
            return await asyncio.gather(*(_continue(client, prompt, route, advance) for prompt in prompts))

        alone = {receiver: await run(receiver) for receiver in receivers}
        status = await settled_status(client)
        for sender, receiver in product(senders, receivers):
            pair, handed = f"{sender} -> {receiver}", await run(f"{sender},{receiver}")
            interval = Interval(status, status := await settled_status(client))
            _judge(pair, prompts, handed, alone[receiver], tolerance, interval, outcome)


def _judge(
    pair: str,
    prompts: list[list[int]],
    handed: list[Continuation],
    alone: list[Continuation],
    tolerance: Tolerance,
    interval: Interval,
    outcome: Outcome,
) -> None:
    comparisons, problems = {}, []
    for index, (prompt, ours, theirs) in enumerate(zip(prompts, handed, alone, strict=True)):
        which = f"prompt {index} ({len(prompt)} tokens)"
        if isinstance(ours, RequestFailed):
            problems.append(f"{which} failed through the hand-off: {ours}")
        elif isinstance(theirs, RequestFailed):
            problems.append(f"{which} failed on decode alone: {theirs}")
        else:
            comparisons[index] = found = compare(ours, theirs, tolerance)
            if found.problem:
                problems.append(f"{which} diverges at position {found.position}: {found.problem}")
    compared = sum(each.compared for each in comparisons.values())
    if not problems and compared < len(prompts):
        problems.append(f"near-ties left only {compared} positions to compare; try --dtype float32")
    if problems:
        outcome.fail(f"{pair}: parity", problems[0] + f" ({len(problems)} of {len(prompts)} prompts fail)")
    else:
        drift, jump = (max(getattr(each, name) for each in comparisons.values()) for name in ("drift", "jump"))
        margins = f"drift {drift:.2g} of {tolerance.drift:g} allowed, jump {jump:.2g} of {tolerance.jump:g}"
        outcome.succeed(f"{pair}: parity", f"{compared} positions agree; {margins}")
    proof = prove_transfer(interval, len(prompts), sum(map(len, prompts)))
    outcome.add_proof(f"{pair}: transfer", proof)
    rows = [{"prompt": index, "prompt_tokens": len(prompts[index]), **asdict(c)} for index, c in comparisons.items()]
    outcome.details["pairs"].append({"pair": pair, "prompts": rows, "problems": problems, "transfer": asdict(proof)})


async def _prompts(client: Client, status: Status) -> list[list[int]]:
    context = client.max_model_len or 2048
    if context < SHORTEST_CONTEXT:
        raise Refused(f"--parity needs a context of {SHORTEST_CONTEXT} tokens, not {context}. Raise --max-model-len.")
    opening = (await client.post("/tokenize", {"prompt": "Copy"}))["tokens"]  # with BOS, for models that need it
    block_size = max(instance.block_size or 0 for instance in status.instances)
    return copy_prompts(opening, await client.ordinary_tokens(), block_size, context)


def _routes(status: Status, role: str) -> list[str]:
    """Each data-parallel rank has its own KV and its own links."""
    routes = []
    for instance in status.of_role(role):
        routes += [f"{instance.name}/{rank}" for rank in range(instance.dp)] if instance.dp > 1 else [instance.name]
    return routes


async def _continue(client: Client, prompt: list[int], route: str, advance: Callable[[], object]) -> Continuation:
    body = {
        "prompt": prompt,
        "max_tokens": NEW_TOKENS,
        "temperature": 0,
        "repetition_penalty": 1,  # a model's default would work against copying
        "ignore_eos": True,
        "logprobs": TOP_LOGPROBS,
        "return_tokens_as_token_ids": True,
        "cache_salt": uuid4().hex,
    }
    try:
        logprobs = (await client.post("/v1/completions", body, {ROUTE: route}))["choices"][0]["logprobs"]
        steps = [Step(token, top) for token, top in zip(logprobs["tokens"], logprobs["top_logprobs"], strict=True)]
        if len(steps) != NEW_TOKENS:
            return RequestFailed(f"{len(steps)} tokens came back, not {NEW_TOKENS}")
        if not all(math.isfinite(step.top[step.token] + sum(step.top.values())) for step in steps):
            return RequestFailed("its logprobs are not finite")
        return steps
    except RequestFailed as error:
        return error
    except (LookupError, TypeError, ValueError):
        return RequestFailed("the reply lacks a logprob for some token")
    finally:
        advance()
