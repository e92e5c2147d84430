"""GSM8K (Cobbe et al., 2021; MIT licence): from a folder, or downloaded once and checked."""

import os
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path

import requests
from pydantic import Field, field_validator

from launcher.accuracy.options import TEST_ROWS
from launcher.measuring.jsonl import Row, read_rows
from launcher.measuring.output import note
from topology.errors import Refused

SOURCE = (
    "https://raw.githubusercontent.com/openai/grade-school-math/"
    "3101c7d5072418e28b9008a6636bde82a006892c/grade_school_math/data"
)
SHA256 = {
    "train.jsonl": "17f347dc51477c50d4efb83959dbb7c56297aba886e5544ee2aaed3024813465",
    "test.jsonl": "3730d312f6e3440559ace48831e51066acaca737f6eabec99bccb9e4b3c39d14",
}
TRAIN_ROWS = 7473


class Problem(Row):
    question: str = Field(min_length=1)
    answer: str

    @field_validator("answer")
    @classmethod
    def _has_a_result(cls, answer: str) -> str:
        if "#### " not in answer or not any(map(str.isdecimal, answer.rpartition("#### ")[2])):
            raise ValueError("must end with '#### ' and the number")
        return answer


@dataclass(frozen=True)
class Dataset:
    folder: Path
    train: list[Problem]
    test: list[Problem]

    def check_size(self, questions: int, shots: int) -> None:
        for name, rows, needed, flag in (
            ("test.jsonl", self.test, questions, "--num-questions"),
            ("train.jsonl", self.train, shots, "--num-fewshot"),
        ):
            if len(rows) < needed:
                raise Refused(
                    f"{self.folder / name} has {len(rows)} rows, and {needed} are needed. "
                    f"If it is cut short, copy it again; otherwise lower {flag}."
                )


def load_dataset(folder: Path | None) -> Dataset:
    folder = folder or _downloaded()
    train, test = (read_rows(folder / name, Problem) for name in ("train.jsonl", "test.jsonl"))
    if (len(train), len(test)) != (TRAIN_ROWS, TEST_ROWS):
        note(
            f"note: {folder} has {len(train)} training and {len(test)} test rows, where GSM8K has {TRAIN_ROWS} and "
            f"{TEST_ROWS}. Published scores may not apply."
        )
    return Dataset(folder, train, test)


def _downloaded() -> Path:
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "disagg" / "gsm8k"
    for name, digest in SHA256.items():
        try:
            _fetch(folder / name, digest)
        except (OSError, ValueError) as error:
            why = type(error).__name__ if isinstance(error, requests.ConnectionError) else error
            raise Refused(
                f"Cannot download {SOURCE}/{name} to {folder}: {why}. "
                "Try again, or give --data a folder that holds train.jsonl and test.jsonl."
            ) from None
    return folder


def _fetch(path: Path, digest: str) -> None:
    if path.exists() and sha256(path.read_bytes()).hexdigest() == digest:
        return
    note(f"Downloading GSM8K's {path.name}")
    reply = requests.get(f"{SOURCE}/{path.name}", timeout=30)
    reply.raise_for_status()
    if sha256(reply.content).hexdigest() != digest:
        raise ValueError("what arrived has the wrong SHA-256")
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(f".{os.getpid()}")  # another run may be reading the file
    partial.write_bytes(reply.content)
    partial.replace(path)
