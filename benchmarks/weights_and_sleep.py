"""Measures what new weights cost a pair's clients, how much memory sleep frees, and how long a wake takes.

    python -m benchmarks.weights_and_sleep MODEL OTHER_MODEL [LAUNCH OPTIONS...]

OTHER_MODEL has the same shape. A copy will do, but not links, as the ranks would not hash those again. On one GPU, add
--share-gpus. It prints a line of JSON for each measurement.
"""

import json
import random
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pynvml

from tests.deployments import command, deploy, environment
from tests.local_stack import Client, events

ARRIVAL_SECONDS = 0.2
PROMPT_TOKENS, OUTPUT_TOKENS = 200, 128


def first_token_seconds(client, max_tokens):
    began = time.perf_counter()
    prompt = random.choices(range(100, 250), k=PROMPT_TOKENS)
    reply = client.post(prompt=prompt, max_tokens=max_tokens, ignore_eos=True, stream=True, return_token_ids=True)
    reply.raise_for_status()
    arrivals = [(time.perf_counter() - began, chunk) for chunk in events(reply)]
    assert "error" not in arrivals[-1][1], arrivals[-1][1]
    return arrivals[0][0]


def seconds_of(deployment, *words):
    """It includes the command's own start."""
    began = time.perf_counter()
    done = subprocess.run(command(*words, "--port", deployment.port), env=environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return time.perf_counter() - began


def gpu_bytes(deployment):
    """The used and the total memory of the deployment's GPUs."""
    indices = {gpu for instance in deployment.status()["instances"] for gpu in instance["gpus"]}
    if not indices:
        return 0, 0
    pynvml.nvmlInit()
    memories = [pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByIndex(index)) for index in indices]
    return sum(each.used for each in memories), sum(each.total for each in memories)


def measure_new_weights(deployment, client, model):
    """Requests arrive at a fixed rate, whether or not earlier ones have been answered."""
    done, waits = threading.Event(), []

    def keep_sending():
        while not done.wait(ARRIVAL_SECONDS):
            waits.append(threads.submit(first_token_seconds, client, OUTPUT_TOKENS))

    pids = [each["pids"] for each in deployment.status()["instances"]]
    with ThreadPoolExecutor(256) as threads:
        sending = threads.submit(keep_sending)
        try:
            seconds = seconds_of(deployment, "apply", "--model", model)
        finally:
            done.set()
            sending.result()
    return {
        "apply_s": seconds,
        "requests": len(waits),
        "longest_ttft_s": max(each.result() for each in waits),
        "kept_processes": pids == [each["pids"] for each in deployment.status()["instances"]],
    }


def measure_sleep(deployment, client, level):
    awake, total = gpu_bytes(deployment)
    sleep_seconds = seconds_of(deployment, "sleep", "--level", level)
    asleep, _ = gpu_bytes(deployment)
    wake_seconds = seconds_of(deployment, "wake")
    times = {"wake_s": wake_seconds, "wake_to_first_token_s": wake_seconds + first_token_seconds(client, max_tokens=2)}
    shares = {"freed_share": 1 - asleep / awake, "gpu_free_share": 1 - asleep / total} if total else {}
    return {"level": level, "sleep_s": sleep_seconds} | times | shares


def report(figures):
    rounded = {name: round(value, 3) if isinstance(value, float) else value for name, value in figures.items()}
    print(json.dumps(rounded), flush=True)


def main(model, other_model, *options):
    with deploy("--model", model, "--enable-sleep-mode", *options) as deployment:
        client = Client(deployment.url)
        report({"idle_ttft_s": min(first_token_seconds(client, max_tokens=2) for _ in range(3))})
        report({"command_start_s": seconds_of(deployment, "wake")})  # it is awake, so this has nothing to do
        report(measure_new_weights(deployment, client, other_model))
        for level in (1, 1, 2):  # the first sleep also pins host memory
            report(measure_sleep(deployment, client, level))


if __name__ == "__main__":
    main(*sys.argv[1:])
