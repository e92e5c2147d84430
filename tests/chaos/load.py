"""Clients that stream known requests without a break, and compare every token."""

import json
import random
import threading
import time
from contextlib import contextmanager
from itertools import islice

import requests

HANG_SECONDS = 180


def make_bodies(rng, model, count=48):
    """Half greedy, half seeded."""
    common = {"model": model, "ignore_eos": True, "return_token_ids": True, "stream": True}
    return [
        common
        | {"prompt": [rng.randrange(2, 250) for _ in range(rng.randint(1, 200))], "max_tokens": rng.randint(8, 40)}
        | ({"temperature": 0.8, "seed": number} if number % 2 else {"temperature": 0})
        for number in range(count)
    ]


def stream(url, body):
    """The answer's tokens, as they come. Raises unless the stream ends properly."""
    with requests.post(f"{url}/v1/completions", json=body, stream=True, timeout=HANG_SECONDS) as reply:
        assert reply.status_code == 200, reply.text
        for line in filter(None, reply.iter_lines(chunk_size=None)):
            if line == b"data: [DONE]":
                return
            event = json.loads(line.removeprefix(b"data: "))
            assert "choices" in event, event
            yield from event["choices"][0]["token_ids"]
    raise AssertionError("the stream was cut off")


class Load:
    def __init__(self, url, bodies):
        self.url, self.bodies = url, bodies
        self.expected = [list(stream(url, body)) for body in bodies]
        self.finished, self.problems, self.waits = [], [], []

    @contextmanager
    def running(self, seed, clients=4):
        stop = threading.Event()
        threads = [threading.Thread(target=self._ask, args=(f"{seed}/{n}", stop), daemon=True) for n in range(clients)]
        for thread in threads:
            thread.start()
        try:
            yield
        finally:
            stop.set()
        for thread in threads:
            thread.join()

    def hang_up(self, body, after):
        tokens = stream(self.url, body | {"max_tokens": 300})
        assert len(list(islice(tokens, after))) == after
        tokens.close()

    def _ask(self, seed, stop):
        rng = random.Random(seed)
        while not stop.wait(rng.random() / 4):
            number, tokens, last = rng.randrange(len(self.bodies)), [], time.monotonic()
            try:
                for token in stream(self.url, self.bodies[number]):
                    tokens.append(token)
                    if (wait := time.monotonic() - last) > 0.05:
                        self.waits.append(wait)
                    last += wait
                assert tokens == self.expected[number], f"{tokens} in place of {self.expected[number]}"
            except Exception as error:
                self.problems.append(f"request {number}: {error!r}")
            self.finished.append(number)
