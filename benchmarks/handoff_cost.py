"""Measures the latency that the KV transfer adds to the second token, and the cost of an unseen prompt length.

    python -m benchmarks.handoff_cost URL [LENGTH...]

Requests alternate between the prefill-to-decode path and prefill-0 alone, which acts as a colocated baseline.
"""

import json
import random
import statistics
import sys
import time

import requests

ROUNDS = 7


def time_tokens(http, url, length, route):
    """Milliseconds to the first and the second token, and the router's times for each stage."""
    prompt = random.choices(range(100, 250), k=length)
    body = dict(prompt=prompt, max_tokens=3, temperature=0, ignore_eos=True, stream=True, return_token_ids=True)
    headers = {"X-Disagg-Route": route, "X-Disagg-Timings": "1", "Content-Type": "application/json"}
    request = http.prepare_request(requests.Request("POST", f"{url}/v1/completions", headers, data=json.dumps(body)))
    began = time.perf_counter()
    reply = http.send(request, stream=True)
    reply.raise_for_status()
    lines = [(1e3 * (time.perf_counter() - began), line) for line in reply.iter_lines(None) if b"{" in line]
    return {"first_ms": lines[0][0], "second_ms": lines[1][0]} | json.loads(lines[-1][1][6:])["timings"]


def main(url, *lengths):
    http = requests.Session()
    for length in map(int, lengths or (1024, 4096, 16384)):
        runs = {"alone": [], "handoff": [], "handoff, new lengths": []}
        for shorter in range(1, ROUNDS + 1):
            runs["alone"].append(time_tokens(http, url, length, "prefill-0"))
            runs["handoff"].append(time_tokens(http, url, length, "handoff"))
            runs["handoff, new lengths"].append(time_tokens(http, url, length - shorter, "handoff"))
        for name, times in runs.items():
            medians = {key: round(statistics.median(each[key] for each in times), 2) for key in times[0]}
            print(json.dumps({"tokens": length, "route": name} | medians), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
