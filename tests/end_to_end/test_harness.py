"""lm-evaluation-harness scores the router as it scores transformers."""

import json
import os
import shutil
import subprocess

import pytest
import yaml

from disagg.checkpoint.hub import download
from tests.deployments import deploy
from tests.prose import SMOL

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("lm_eval"), reason="needs lm-eval[api,hf] on PATH")]
CAPITALS = {"France": "Paris", "Japan": "Tokyo", "Peru": "Lima", "Mali": "Bamako", "Laos": "Vientiane", "Fiji": "Suva"}
TASKS = {
    "writing": dict(
        output_type="generate_until", doc_to_target="{{choices[label]}}", metric_list=[{"metric": "exact_match"}],
        generation_kwargs=dict(until=[".", ",", "\n"], max_gen_toks=8, do_sample=False, temperature=0),
    ),
    "choosing": dict(
        output_type="multiple_choice", doc_to_choice="choices", doc_to_target="label", target_delimiter="",
        metric_list=[{"metric": "acc"}],
    ),
}  # fmt: skip


def write_tasks(folder):
    choices = [f" {city}" for city in CAPITALS.values()]
    rows = [dict(country=country, choices=choices, label=label) for label, country in enumerate(CAPITALS)]
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    data = dict(dataset_path="json", dataset_kwargs={"data_files": {"test": str(folder / "rows.jsonl")}})
    for name, task in TASKS.items():
        task = task | data | dict(task=name, test_split="test", doc_to_text="The capital of {{country}} is")
        (folder / f"{name}.yaml").write_text(yaml.safe_dump(task))


def evaluate(folder, backend, arguments):
    """Each task's score, the texts, and the log-likelihoods."""
    out, offline = folder / backend, {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_HOME": str(folder)}
    command = ["lm_eval", "--model", backend, "--model_args", arguments, "--tasks", ",".join(TASKS), "--device", "cpu"]
    subprocess.run(
        [*command, "--include_path", folder, "--log_samples", "-o", out], env=os.environ | offline, check=True
    )
    results = json.loads(next(out.rglob("results_*.json")).read_text())["results"]
    writing, choosing = (
        [json.loads(line)["filtered_resps"] for line in next(out.rglob(f"samples_{name}_*")).read_text().splitlines()]
        for name in TASKS
    )
    scores = results["writing"]["exact_match,none"], results["choosing"]["acc,none"]
    return scores, writing, [float(logprob) for row in choosing for logprob, _ in row]


def test_generation_and_log_likelihood_tasks_score_the_same(tmp_path):
    write_tasks(tmp_path)
    model = download(SMOL, weights=True)
    expected = evaluate(tmp_path, "hf", f"pretrained={model},dtype=float32")
    with deploy("--model", SMOL, "--device", "cpu") as deployment:
        remote = f"model={SMOL},tokenizer={model},base_url={deployment.url}/v1/completions"
        scores, texts, logprobs = evaluate(tmp_path, "local-completions", remote)
    assert (scores, texts) == expected[:2] and min(scores) > 0
    assert logprobs == pytest.approx(expected[2], abs=1e-3)
