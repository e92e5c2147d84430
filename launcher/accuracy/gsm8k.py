"""Asks the questions through the hand-off, and judges the answers, the requests and the transfer."""

import asyncio
from collections import Counter
from dataclasses import asdict

from launcher.accuracy.dataset import Dataset
from launcher.accuracy.options import Exam
from launcher.accuracy.outcome import Outcome
from launcher.accuracy.scoring import SCORINGS, confidence_interval, passing_range
from launcher.accuracy.transfer_proof import prove_transfer
from launcher.measuring.client import ROUTE, Client, Json, RequestFailed
from launcher.measuring.output import progress
from launcher.measuring.status import Interval, settled_status


async def check_gsm8k(
    client: Client, exam: Exam, data: Dataset, model: str, concurrency: int, handoff: bool, outcome: Outcome
) -> None:
    passing = passing_range(exam, model)
    answers: list[Json] = []
    outcome.details.update(exam.model_dump(exclude={"expected", "tolerance"}), passing_range=passing, answers=answers)
    before = await settled_status(client) if handoff else None
    try:
        await _ask_all(client, exam, data, concurrency, {ROUTE: "handoff"} if handoff else {}, answers)
    finally:
        answers.sort(key=lambda answer: answer["index"])
        _judge(answers, exam.num_questions, passing, outcome)
    if before is None:
        outcome.skip("transfer", "not checked, as --colocated was given")
        return
    proof = prove_transfer(Interval(before, await settled_status(client)), len(answers))
    outcome.details["transfer"] = asdict(proof)
    outcome.add_proof("transfer", proof)


async def _ask_all(
    client: Client, exam: Exam, data: Dataset, concurrency: int, headers: dict[str, str], answers: list[Json]
) -> None:
    scoring = SCORINGS[exam.scoring]
    waiting = enumerate(scoring.prompts(data, exam.num_questions, exam.num_fewshot))
    settings = {"max_tokens": exam.max_tokens, "temperature": 0, "stop": scoring.stops}

    async def ask_in_turn() -> None:
        for index, prompt in waiting:
            problem = data.test[index]
            answer: Json = {"index": index, "question": problem.question, "expected": scoring.extract(problem.answer)}
            try:
                text = _text(await client.post("/v1/completions", {"prompt": prompt, **settings}, headers))
                found = scoring.extract(text)
                answer |= {"text": text, "answer": found, "correct": found is not None and found == answer["expected"]}
            except RequestFailed as error:
                answer["error"] = str(error)
            answers.append(answer)
            advance()

    with progress("gsm8k", exam.num_questions) as advance:
        await asyncio.gather(*(ask_in_turn() for _ in range(min(concurrency, exam.num_questions))))


def _text(reply: Json) -> str:
    match reply:
        case {"choices": [{"finish_reason": "abort" | "error" as reason}]}:
            raise RequestFailed(f"the request ended with finish_reason {reason}")
        case {"choices": [{"text": str(text)}]}:
            return text
    raise RequestFailed("the reply holds no completion")


def _judge(answers: list[Json], questions: int, passing: tuple[float, float], outcome: Outcome) -> None:
    errors = Counter(answer["error"] for answer in answers if "error" in answer)
    answered, correct = len(answers) - errors.total(), sum(answer.get("correct", False) for answer in answers)
    outcome.details.update(answered=answered, correct=correct, failed=errors.total(), accuracy=None)
    if errors:
        outcome.fail("requests", f"{errors.total()} of {questions} failed, most with: {errors.most_common(1)[0][0]}")
    elif answered < questions:
        outcome.fail("requests", f"only {answered} of {questions} were answered")
    else:
        outcome.succeed("requests", f"all {questions} were answered")
    if not answered:
        return
    score, (low, high) = correct / answered, confidence_interval(correct, answered)
    outcome.details.update(accuracy=score, confidence_interval=[low, high])
    message = f"{score:.3f} ({correct} of {answered}; 95% interval {low:.3f} to {high:.3f})"
    if answered < questions:
        outcome.skip("accuracy", f"{message}, over the answered questions only")
    else:
        record = outcome.succeed if passing[0] <= score <= passing[1] else outcome.fail
        record("accuracy", f"{message}; passing is {passing[0]:g} to {passing[1]:g}")
