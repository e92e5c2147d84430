"""The GSM8K eval (Cobbe et al., 2021; MIT licence): downloads the data, sends the questions and scores the answers."""

import asyncio
import os
import random
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, dataclass
from hashlib import sha256
from math import sqrt
from pathlib import Path

import requests
from pydantic import Field, field_validator

from launcher.accuracy.config import GSM8K_TEST_ROWS, Gsm8kOptions
from launcher.accuracy.report import EvalResult, prove_transfer
from launcher.api_client import ROUTE_HEADER, ApiClient, Json, RequestFailed, StatusDelta
from launcher.harness import JsonlRecord, progress_bar
from launcher.text import note
from topology.errors import Refused

DATA_URL = (
    "https://raw.githubusercontent.com/openai/grade-school-math/"
    "3101c7d5072418e28b9008a6636bde82a006892c/grade_school_math/data"
)
SHA256 = {
    "train.jsonl": "17f347dc51477c50d4efb83959dbb7c56297aba886e5544ee2aaed3024813465",
    "test.jsonl": "3730d312f6e3440559ace48831e51066acaca737f6eabec99bccb9e4b3c39d14",
}
GSM8K_TRAIN_ROWS = 7473
LM_EVAL_FEWSHOT_SEED = 1234

# The scores that vLLM's run_accuracy_test.sh expects: 5-shot, with lm-eval's scoring.
EXPECTED_SCORES = {
    "Qwen/Qwen3-0.6B": 0.41,
    "deepseek-ai/deepseek-vl2-tiny": 0.19,
    "deepseek-ai/deepseek-vl2-small": 0.59,
    "deepseek-ai/DeepSeek-V2-Lite-Chat": 0.65,
    "deepseek-ai/DeepSeek-V4-Flash": 0.95,
    "google/gemma-3-4b-it": 0.74,
    "ibm-granite/granite-4.0-h-tiny": 0.77,
}


class Gsm8kProblem(JsonlRecord):
    question: str = Field(min_length=1)
    answer: str

    @field_validator("answer")
    @classmethod
    def _ends_with_a_number(cls, answer: str) -> str:
        _, marker, ending = answer.rpartition("#### ")
        if not marker or not any(char.isdecimal() for char in ending):
            raise ValueError("must end with '#### ' and the number")
        return answer


@dataclass(frozen=True)
class Gsm8kDataset:
    folder: Path
    train: list[Gsm8kProblem]
    test: list[Gsm8kProblem]

    def check_size(self, options: Gsm8kOptions) -> None:
        for name, rows, needed, flag in (
            ("test.jsonl", self.test, options.num_questions, "--num-questions"),
            ("train.jsonl", self.train, options.num_fewshot, "--num-fewshot"),
        ):
            if len(rows) < needed:
                raise Refused(
                    f"{self.folder / name} has {len(rows)} rows, and {needed} are needed. "
                    f"If it is cut short, copy it again; otherwise lower {flag}."
                )


def load_dataset(folder: Path | None) -> Gsm8kDataset:
    """Reads the data from `folder`. If that is None, downloads it once into the user's cache directory."""
    folder = folder or _download_dataset()
    train = Gsm8kProblem.read_file(folder / "train.jsonl")
    test = Gsm8kProblem.read_file(folder / "test.jsonl")
    if len(train) != GSM8K_TRAIN_ROWS or len(test) != GSM8K_TEST_ROWS:
        note(
            f"note: {folder} has {len(train)} training and {len(test)} test rows, where GSM8K has "
            f"{GSM8K_TRAIN_ROWS} and {GSM8K_TEST_ROWS}. Published scores may not apply."
        )
    return Gsm8kDataset(folder, train, test)


def _download_dataset() -> Path:
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "disagg" / "gsm8k"
    for name, digest in SHA256.items():
        try:
            _download_file(folder / name, digest)
        except (OSError, ValueError) as error:
            why = type(error).__name__ if isinstance(error, requests.ConnectionError) else error
            raise Refused(
                f"Cannot download {DATA_URL}/{name} to {folder}: {why}. "
                "Try again, or give --data a folder that holds train.jsonl and test.jsonl."
            ) from None
    return folder


def _download_file(path: Path, digest: str) -> None:
    """Downloads and verifies a file. torch.hub's downloader has no timeout, so a stalled server would hang it."""
    if path.exists() and sha256(path.read_bytes()).hexdigest() == digest:
        return
    note(f"Downloading GSM8K's {path.name}")
    reply = requests.get(f"{DATA_URL}/{path.name}", timeout=30)
    reply.raise_for_status()
    if sha256(reply.content).hexdigest() != digest:
        raise ValueError("the download has the wrong SHA-256")
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(f".{os.getpid()}")  # renamed into place, as another run may be reading the file
    partial.write_bytes(reply.content)
    partial.replace(path)


@dataclass(frozen=True)
class Gsm8kScoring:
    """One of the two ways in which vLLM's tests score GSM8K. Their scores are not interchangeable."""

    random_fewshot: bool  # draw new examples for each question; otherwise use the first training rows
    stop: tuple[str, ...]
    extract_answer: Callable[[str], str | None]  # applied to both the completion and the reference answer
    tolerance: float
    two_sided: bool  # a score far above the expected one fails too

    def prompts(self, data: Gsm8kDataset, num_questions: int, num_fewshot: int) -> list[str]:
        rng = random.Random(LM_EVAL_FEWSHOT_SEED)
        prompts = []
        for problem in data.test[:num_questions]:
            examples = rng.sample(data.train, num_fewshot) if self.random_fewshot else data.train[:num_fewshot]
            context = "".join(f"Question: {each.question}\nAnswer: {each.answer}\n\n" for each in examples)
            prompts.append(f"{context}Question: {problem.question}\nAnswer:")
        return prompts


def _strict_match(text: str) -> str | None:
    match = re.search(r"#### (-?[0-9.,]+)", text)
    return match[1].replace(",", "").removesuffix(".") if match else None


def _last_number(text: str) -> str | None:
    numbers = re.findall(r"[0-9]+", text.replace(",", ""))
    return numbers[-1] if numbers else None


SCORINGS = {
    "lm-eval": Gsm8kScoring(
        random_fewshot=True,
        stop=("Question:", "</s>", "<|im_end|>"),
        extract_answer=_strict_match,
        tolerance=0.05,
        two_sided=True,
    ),
    "vllm": Gsm8kScoring(
        random_fewshot=False,
        stop=("Question", "Assistant:", "<|separator|>"),
        extract_answer=_last_number,
        tolerance=0.08,
        two_sided=False,
    ),
}


def passing_range(options: Gsm8kOptions, model: str) -> tuple[float, float]:
    """The lowest and the highest score that pass."""
    expected = options.expected
    if expected is None and options.scoring == "lm-eval" and options.num_fewshot == 5:
        expected = {name.lower(): score for name, score in EXPECTED_SCORES.items()}.get(model.lower())
    if expected is None:
        raise Refused(
            f"No expected GSM8K score is known for {model} ({options.num_fewshot}-shot, {options.scoring} scoring). "
            "Give one with --expected 0.41 or in an eval file (accuracy_threshold), or use --parity, which "
            "needs none. To measure one: --colocated --expected 0 --tolerance 1."
        )
    scoring = SCORINGS[options.scoring]
    tolerance = scoring.tolerance if options.tolerance is None else options.tolerance
    lowest = round(expected - tolerance, 9)  # rounded, since 0.34 - 0.02 is not 0.32 in floating point
    highest = round(expected + tolerance, 9) if scoring.two_sided else 1.0
    return max(0.0, lowest), min(1.0, highest)


def confidence_interval(correct: int, total: int) -> tuple[float, float]:
    """The 95% Wilson score interval. Unlike the normal approximation, it is valid near 0 and 1."""
    z = 1.96
    centre = correct + z * z / 2
    spread = z * sqrt(correct * (total - correct) / total + z * z / 4)
    scale = total + z * z
    return max(0.0, (centre - spread) / scale), min(1.0, (centre + spread) / scale)


async def check_gsm8k(
    client: ApiClient,
    options: Gsm8kOptions,
    data: Gsm8kDataset,
    result: EvalResult,
    *,
    model: str,
    concurrency: int,
    handoff: bool,
) -> None:
    """Adds three checks to `result`: all requests succeeded, the score passes, and the KV was transferred."""
    passing = passing_range(options, model)
    answers: list[Json] = []
    result.details.update(options.model_dump(exclude={"expected", "tolerance"}), passing_range=passing, answers=answers)
    before = await client.settled_status() if handoff else None
    try:
        await _ask_questions(client, options, data, concurrency, handoff, answers)
    finally:  # an interrupted run still reports the answers that it has
        answers.sort(key=lambda answer: answer["index"])
        _score_answers(answers, options.num_questions, passing, result)
    if before is None:
        result.add_check("transfer", "not checked, as --colocated was given", passed=None)
        return
    proof = prove_transfer(StatusDelta(before, await client.settled_status()), len(answers))
    result.details["transfer"] = asdict(proof)
    result.add_proof("transfer", proof)


async def _ask_questions(
    client: ApiClient, options: Gsm8kOptions, data: Gsm8kDataset, concurrency: int, handoff: bool, answers: list[Json]
) -> None:
    scoring = SCORINGS[options.scoring]
    unasked = enumerate(scoring.prompts(data, options.num_questions, options.num_fewshot))  # shared by the workers
    sampling = {"max_tokens": options.max_tokens, "temperature": 0, "stop": scoring.stop}
    headers = {ROUTE_HEADER: "handoff"} if handoff else {}

    async def worker() -> None:
        for index, prompt in unasked:
            problem = data.test[index]
            expected = scoring.extract_answer(problem.answer)
            answer: Json = {"index": index, "question": problem.question, "expected": expected}
            try:
                text = _completion_text(await client.post("/v1/completions", {"prompt": prompt, **sampling}, headers))
                found = scoring.extract_answer(text)
                answer |= {"text": text, "answer": found, "correct": found is not None and found == expected}
            except RequestFailed as error:
                answer["error"] = str(error)
            answers.append(answer)
            advance()

    with progress_bar("gsm8k", options.num_questions) as advance:
        async with asyncio.TaskGroup() as workers:
            for _ in range(min(concurrency, options.num_questions)):
                workers.create_task(worker())


def _completion_text(reply: Json) -> str:
    match reply:
        case {"choices": [{"finish_reason": "abort" | "error" as reason}]}:
            raise RequestFailed(f"the request ended with finish_reason {reason}")
        case {"choices": [{"text": str(text)}]}:
            return text
    raise RequestFailed("the reply holds no completion")


def _score_answers(answers: list[Json], num_questions: int, passing: tuple[float, float], result: EvalResult) -> None:
    errors = Counter(answer["error"] for answer in answers if "error" in answer)
    failed = errors.total()
    answered = len(answers) - failed
    correct = sum(answer.get("correct", False) for answer in answers)
    result.details.update(answered=answered, correct=correct, failed=failed, accuracy=None)
    if failed:
        commonest, _ = errors.most_common(1)[0]
        result.add_check("requests", f"{failed} of {num_questions} failed, most with: {commonest}", passed=False)
    elif answered < num_questions:
        result.add_check("requests", f"only {answered} of {num_questions} were answered", passed=False)
    else:
        result.add_check("requests", f"all {num_questions} were answered", passed=True)
    if not answered:
        return

    score = correct / answered
    low, high = confidence_interval(correct, answered)
    result.details.update(accuracy=score, confidence_interval=[low, high])
    message = f"{score:.3f} ({correct} of {answered}; 95% interval {low:.3f} to {high:.3f})"
    if answered < num_questions:
        result.add_check("accuracy", f"{message}, over the answered questions only", passed=None)
    else:
        lowest, highest = passing
        message += f"; passing is {lowest:g} to {highest:g}"
        result.add_check("accuracy", message, passed=lowest <= score <= highest)
