"""Compares `disagg simulate` with real runs, from idle to saturated.

    python -m benchmarks.simulation_error measure FILE URL MODEL [OPTIONS]    the OPTIONS that URL was launched with
    python -m benchmarks.simulation_error compare FILE... [-- --costs COSTS]

`measure` needs the deployment. `compare` needs only the files, which hold the model's config.json.
"""

import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from disagg.checkpoint.hub import read_config
from launcher.text import table

SLOS = "--max-ttft-ms 1000 --max-itl-ms 50"
LOADS = {
    "one client": "--concurrency 1 --requests 5 --input-tokens 500-5000 --output-tokens 48",
    "Poisson": "--rate 4,10,20 --duration 6 --input-tokens lognormal:1400:0.8 --output-tokens lognormal:110:0.5:300",
    "saturated": "--concurrency 64 --requests 128 --input-tokens 600-1800 --output-tokens 80-240",
    "chats": "--workload chat --prefix-tokens 5000 --input-tokens 200-600 --output-tokens 60 --concurrency 20 "
    "--requests 80",
}
FIGURES = {
    "tokens/s": lambda run: run["output_tokens_per_s"],
    "mean ITL": lambda run: run["gap_ms"]["mean"],
    "median TTFT": lambda run: run["first_token_ms"]["p50"],
}


def runs_of(*arguments, load):
    command = [sys.executable, "-m", "launcher", *arguments, *f"{load} {SLOS} --json".split()]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        errors = [run["errors"] for run in json.loads(done.stdout or "{}").get("runs", ())]
        sys.exit(f"{done.stderr}{errors}")
    return json.loads(done.stdout)["runs"]


def measure(path, url, model, *options):
    record = {"config": read_config(model), "options": options, "loads": {}}
    for name, load in LOADS.items():
        record["loads"][name] = {"flags": load, "runs": runs_of("bench", "--url", url, load=load)}
        Path(path).write_text(json.dumps(record))


def compare(paths, simulate_options):
    rows, errors = [], {name: [] for name in (*FIGURES, "share in SLO")}
    for path in map(Path, paths):
        record = json.loads(path.read_text())
        with tempfile.TemporaryDirectory() as model:
            Path(model, "config.json").write_text(json.dumps(record["config"]))
            for name, load in record["loads"].items():
                predictions = runs_of("simulate", model, *record["options"], *simulate_options, load=load["flags"])
                for real, predicted in zip(load["runs"], predictions, strict=True):
                    row = {"file": path.stem, "load": f"{name} {real['rate'] or ''}"}
                    for title, figure in FIGURES.items():
                        errors[title].append(figure(predicted) / figure(real) - 1)
                        row[title] = f"{figure(real):.1f} {errors[title][-1]:+.0%}"
                    errors["share in SLO"].append(predicted["good_share"] - real["good_share"])
                    rows.append(row | {"share in SLO": f"{real['good_share']:.2f} {errors['share in SLO'][-1]:+.2f}"})
    print("Each cell has the measured figure, and the prediction's error.", *table(rows), sep="\n")
    for title, values in errors.items():
        print(f"{title}: median error {statistics.median(map(abs, values)):.3f}, worst {max(map(abs, values)):.3f}")


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["measure", path, url, model, *options]:
            measure(path, url, model, *options)
        case ["compare", *words] if words:
            end = words.index("--") if "--" in words else len(words)
            compare(words[:end], words[end + 1 :])
        case _:
            sys.exit(__doc__)
