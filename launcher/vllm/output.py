"""Copies what vLLM prints into our log, and learns from it how a start is going."""

import re
import sys
from typing import IO

STAGES = {
    "Starting to load model": "loading the model",
    "Loading weights took": "warming up",
    "Capturing CUDA graphs": "capturing CUDA graphs",
}
COLLISION = re.compile(r"address already in use|EADDRINUSE", re.IGNORECASE)
ERROR = re.compile(r"\b(\w*Error|Exception|error): .+")
AFTERMATH = re.compile(r"WARNING|root cause|initialization failed")  # the lines that do not say why


class Output:
    def __init__(self) -> None:
        self.stage = "starting vLLM"
        self.port_taken = False  # it does not always exit then: with its side channel's taken, it waits for ever
        self.last_error: str | None = None

    def follow(self, stream: IO[bytes]) -> None:
        """Returns when the last process of the tree has ended."""
        with stream:
            for raw in stream:
                line = raw.decode(errors="replace")
                print(line, end="", file=sys.stderr, flush=True)
                self.stage = next((stage for sign, stage in STAGES.items() if sign in line), self.stage)
                self.port_taken |= bool(COLLISION.search(line))
                if (error := ERROR.search(line)) and not AFTERMATH.search(line):
                    self.last_error = error[0].strip()
