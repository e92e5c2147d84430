"""The two ways in which vLLM's tests score GSM8K. Their scores are not interchangeable."""

import random
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import repeat
from math import sqrt

from launcher.accuracy.dataset import Dataset, Problem
from launcher.accuracy.options import Exam
from topology.errors import Refused


@dataclass(frozen=True)
class Scoring:
    shots: Callable[[Sequence[Problem], int], Iterator[Sequence[Problem]]]  # the examples for each question in turn
    stops: tuple[str, ...]
    extract: Callable[[str], str | None]  # from a completion, and from the data's answer
    tolerance: float
    two_sided: bool  # a score far above the expected one fails too

    def prompts(self, data: Dataset, questions: int, shots: int) -> list[str]:
        return [
            "".join(f"Question: {shot.question}\nAnswer: {shot.answer}\n\n" for shot in examples)
            + f"Question: {problem.question}\nAnswer:"
            for problem, examples in zip(data.test[:questions], self.shots(data.train, shots), strict=False)
        ]


def _drawn_shots(train: Sequence[Problem], count: int) -> Iterator[Sequence[Problem]]:
    rng = random.Random(1234)  # lm-eval's default few-shot seed
    while True:
        yield rng.sample(train, count)


def _first_shots(train: Sequence[Problem], count: int) -> Iterator[Sequence[Problem]]:
    return repeat(train[:count])


def _marked_number(text: str) -> str | None:
    match = re.search(r"#### (-?[0-9.,]+)", text)
    return match[1].replace(",", "").removesuffix(".") if match else None


def _last_number(text: str) -> str | None:
    runs = re.findall(r"[0-9]+", text.replace(",", ""))
    return runs[-1] if runs else None


SCORINGS = {
    "lm-eval": Scoring(_drawn_shots, ("Question:", "</s>", "<|im_end|>"), _marked_number, 0.05, two_sided=True),
    "vllm": Scoring(_first_shots, ("Question", "Assistant:", "<|separator|>"), _last_number, 0.08, two_sided=False),
}

# What vLLM's run_accuracy_test.sh expects, under lm-eval's scoring.
EXPECTED_SCORES = {
    "Qwen/Qwen3-0.6B": 0.41,
    "deepseek-ai/deepseek-vl2-tiny": 0.19,
    "deepseek-ai/deepseek-vl2-small": 0.59,
    "deepseek-ai/DeepSeek-V2-Lite-Chat": 0.65,
    "deepseek-ai/DeepSeek-V4-Flash": 0.95,
    "google/gemma-3-4b-it": 0.74,
    "ibm-granite/granite-4.0-h-tiny": 0.77,
}


def passing_range(exam: Exam, model: str) -> tuple[float, float]:
    scoring, expected = SCORINGS[exam.scoring], exam.expected
    if expected is None and exam.scoring == "lm-eval" and exam.num_fewshot == 5:
        expected = next((score for name, score in EXPECTED_SCORES.items() if name.lower() == model.lower()), None)
    if expected is None:
        raise Refused(
            f"No expected GSM8K score is known for {model} ({exam.num_fewshot}-shot, {exam.scoring} scoring). "
            "Give one with --expected 0.41 or in an eval file (accuracy_threshold), or use --parity, which "
            "needs none. To measure one: --colocated --expected 0 --tolerance 1."
        )
    tolerance = scoring.tolerance if exam.tolerance is None else exam.tolerance
    highest = expected + tolerance if scoring.two_sided else 1.0
    return max(0.0, round(expected - tolerance, 9)), min(1.0, round(highest, 9))  # 0.34 - 0.02 is not 0.32


def confidence_interval(correct: int, total: int) -> tuple[float, float]:
    """Wilson's, at 95%. Unlike the normal approximation it holds near 0 and 1."""
    z = 1.96
    centre, spread = correct + z * z / 2, z * sqrt(correct * (total - correct) / total + z * z / 4)
    return max(0.0, (centre - spread) / (total + z * z)), min(1.0, (centre + spread) / (total + z * z))
