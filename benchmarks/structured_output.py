"""Measures the cost of JSON-schema decoding: the same load with a schema on no request, on all, and on half.

    python -m benchmarks.structured_output URL

The weights may be random, but the tokenizer must be real. Prompts are random tokens with no shared prefix, and every
answer runs to its full length. Random weights would never close a string, so constrained requests get a logit bias on
`"` that gives strings a realistic length. Unconstrained requests have neither the schema nor the bias.
"""

import argparse
import asyncio
import json
import math
import random
import time
from itertools import pairwise

import aiohttp

from benchmarks.streaming import Answer, complete, connect

STRING_TOKENS = 8  # the mean length of an unconstrained string
ORDER = {
    "type": "object",
    "properties": {
        "id": {"type": "string", "pattern": "^[A-Z]{3}-[0-9]{4}$"},
        "placed": {"type": "string", "format": "date"},
        "status": {"enum": ["pending", "shipped", "delivered", "returned"]},
        "customer": {
            "type": "object",
            "properties": {"name": {"type": "string", "maxLength": 80}, "city": {"type": "string"}},
            "required": ["name", "city"],
            "additionalProperties": False,
        },
        "product": {"type": "string"},
        "quantity": {"type": "integer", "minimum": 1, "maximum": 500},
        "gift": {"type": "boolean"},
        "note": {"type": ["string", "null"]},
    },
    "required": ["id", "placed", "status", "customer", "product", "quantity", "gift", "note"],
    "additionalProperties": False,
}


def schema_options(num_tokens: int, quote: int, vocab_size: int) -> dict[str, object]:
    """A schema that needs more orders than max_tokens allows. It bans whitespace, which random weights would spam."""
    orders = {"type": "array", "items": ORDER, "minItems": num_tokens // 16 + 1}
    schema = {"type": "object", "properties": {"orders": orders}, "required": ["orders"], "additionalProperties": False}
    return {
        "structured_outputs": {"json": schema, "disable_any_whitespace": True},
        "logit_bias": {quote: math.log(vocab_size / STRING_TOKENS)},
    }


def count_orders(text: str) -> int:
    """Counts the complete orders in a truncated answer. Raises if they do not match the schema."""
    whole, separator, _ = text.rpartition(',{"id":')
    orders = json.loads(whole + "]}")["orders"] if separator else []
    if not text.startswith('{"orders":[') or any(list(order) != ORDER["required"] for order in orders):
        raise SystemExit(f"An answer does not fit the schema: {text}")
    return len(orders)


def describe(answers: list[Answer], constrained: bool) -> dict[str, float]:
    gaps = sorted(later - earlier for answer in answers for earlier, later in pairwise(answer.token_seconds))
    figures = {
        "gap_mean_ms": 1e3 * sum(gaps) / len(gaps),
        "gap_p50_ms": 1e3 * gaps[len(gaps) // 2],
        "gap_p99_ms": 1e3 * gaps[len(gaps) * 99 // 100],
    }
    if constrained:
        figures["orders_per_answer"] = sum(count_orders(answer.text) for answer in answers) / len(answers)
    return {name: round(value, 2) for name, value in figures.items()}


async def measure(http: aiohttp.ClientSession, options: argparse.Namespace) -> None:
    async with http.post("/tokenize", json={"prompt": '"', "add_special_tokens": False}) as reply:
        reply.raise_for_status()
        [quote] = (await reply.json())["tokens"]
    constraint = schema_options(options.output_tokens, quote, options.vocab_size)

    async def request(constrained: bool, max_tokens: int) -> Answer:
        prompt = random.choices(range(options.vocab_size), k=options.input_tokens)
        return await complete(http, prompt, max_tokens, temperature=1, top_p=1, **constraint if constrained else {})

    async def client(constrained: bool) -> list[Answer]:
        return [await request(constrained, options.output_tokens) for _ in range(options.rounds)]

    for constrained in (False, True):  # the first schema starts the router's compiler
        await request(constrained, max_tokens=16)
    baseline = None
    for load, pattern in {"unconstrained": [False], "all constrained": [True], "half": [False, True]}.items():
        start = time.perf_counter()
        by_client = await asyncio.gather(*(client(pattern[index % len(pattern)]) for index in range(options.clients)))
        rate = options.clients * options.rounds * options.output_tokens / (time.perf_counter() - start)
        baseline = baseline or rate
        report = {"load": load, "output_tokens_per_s": round(rate, 1), "of_unconstrained": round(rate / baseline, 3)}
        for offset, constrained in enumerate(pattern):
            answers = [answer for own in by_client[offset :: len(pattern)] for answer in own]
            report["constrained" if constrained else "unconstrained"] = describe(answers, constrained)
        print(json.dumps(report), flush=True)


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("url")
    parser.add_argument("--clients", type=int, default=128, help="at least 2 (128)")
    parser.add_argument("--rounds", type=int, default=1, help="requests from each client in each load (1)")
    parser.add_argument("--input-tokens", type=int, default=1024)
    parser.add_argument("--output-tokens", type=int, default=512)
    parser.add_argument("--vocab-size", type=int, default=128_000, help="the tokenizer's, or a little less (128000)")
    options = parser.parse_args()
    if options.clients < 2:
        parser.error("half of the clients must be at least one")
    async with connect(options.url) as http:
        await measure(http, options)


if __name__ == "__main__":
    asyncio.run(main())
