"""Measures the best split of this host's GPUs against colocated, and writes a report with the predictions beside it.

It calibrates the simulator, and lets it choose the best disaggregated and the best colocated layout. It measures and
simulates both at the same loads, around their predicted capacities. Then it runs `disagg doctor` and
the multi-GPU tests.
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

from launcher.errors import Failed
from launcher.text import note
from topology.discovery import apply_visible_devices, local_node
from topology.errors import Refused

ROOT = Path(__file__).parent.parent
DEFAULT_SLOS = ["--max-ttft-ms", "5000", "--max-tpot-ms", "50"]
DEFAULT_WORKLOAD = ["--input-tokens", "4000", "--output-tokens", "256", "--requests", "500"]
FIGURES = {
    "Goodput, requests/s": lambda run: run["goodput"]["requests_per_s"],
    "SLO attainment, %": lambda run: 100 * (run["good_share"] or 0),
    "Output tokens/s": lambda run: run["output_tokens_per_s"],
    "Median TTFT, ms": lambda run: run["first_token_ms"] and run["first_token_ms"]["p50"],
    "Mean ITL, ms": lambda run: run["gap_ms"] and run["gap_ms"]["mean"],
    "p99 ITL, ms": lambda run: run["gap_ms"] and run["gap_ms"]["p99"],
}


class Report:
    """It is written as it grows, so an interrupted run leaves what it has found."""

    def __init__(self, folder):
        self.folder = folder
        self.path = folder / "report.md"
        self.problems = []

    def add(self, *paragraphs):
        with self.path.open("a") as file:
            file.writelines(f"{each}\n\n" for each in paragraphs)

    def disagg(self, output_name, *arguments):
        """Runs a command, and returns its JSON output. `bench` also writes that if requests have failed."""
        output = self.folder / f"{output_name}.json"
        words = [*map(str, arguments), "--output", str(output)]
        note(f"Running disagg {arguments[0]} for {output.name}")
        status = subprocess.run([sys.executable, "-m", "launcher", *words]).returncode
        if not output.exists():
            raise Failed(f"`disagg {arguments[0]}` ended with status {status}, and wrote no {output.name}.")
        return json.loads(output.read_text())


def markdown_table(rows):
    lines = [list(rows[0]), ["---"] * len(rows[0]), *(row.values() for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def run_doctor(report):
    note("Running disagg doctor")
    done = subprocess.run([sys.executable, "-m", "launcher", "doctor"], stdout=subprocess.PIPE, text=True)
    report.add("## The host, its links and its all-reduces", f"```\n{done.stdout}```")
    if done.returncode:
        report.problems.append("A check of `disagg doctor` failed.")


def run_tests(report):
    junit = report.folder.absolute() / "tests.xml"
    pytest = [sys.executable, "-m", "pytest", "-q", "-m", "multi_gpu", f"--junitxml={junit}"]
    status = subprocess.run(pytest, cwd=ROOT).returncode
    outcomes = {"passed": [], "failed": [], "skipped": []}
    for case in ElementTree.parse(junit).iter("testcase") if junit.exists() else ():
        tags = {child.tag for child in case}
        outcome = "failed" if tags & {"failure", "error"} else "skipped" if "skipped" in tags else "passed"
        outcomes[outcome].append(case.get("name"))
    report.add("## Multi-GPU tests", ", ".join(f"{len(names)} {outcome}" for outcome, names in outcomes.items()) + ".")
    if outcomes["failed"]:
        report.add("\n".join(f"- `{name}`" for name in outcomes["failed"]))
    if status or not outcomes["passed"]:
        report.problems.append(f"The tests did not pass, or none ran: see {junit.name}.")


def best_of_each_kind(ranking):
    """The simulator's best disaggregated layout and best colocated one, by kind."""
    kinds = {"colocated" if "--colocated" in each["flags"] else "disaggregated": each for each in reversed(ranking)}
    if len(kinds) < 2:
        raise Failed("The model does not fit both disaggregated and colocated on this hardware.")
    if not any(each["met"] for each in kinds.values()):
        raise Failed("No layout is predicted to meet the SLOs. Raise --max-ttft-ms or --max-tpot-ms.")
    return dict(sorted(kinds.items(), reverse=True))


def loads_around(capacities, kind):
    """A light load, each predicted capacity, and an overload."""
    levels = [0.5 * min(capacities), *capacities, 1.3 * max(capacities)]
    return sorted({max(round(level), 1) if kind == "concurrency" else float(f"{level:.3g}") for level in levels})


def comparison_row(kind, measured, predicted):
    row = {"Layout": measured["name"], kind.capitalize(): f"{measured[kind]:g}"}
    for title, figure in FIGURES.items():
        values = (
            "-" if (value := figure(run)) is None else f"{float(f'{value:.3g}'):g}" for run in (measured, predicted)
        )
        row[title] = "{} ({})".format(*values)
    return row | {"Failed": "the run" if measured["error"] else str(measured["failed"])}


def predict(report, model, options, costs):
    best = report.folder / "predicted-best.yaml"
    sweep = report.disagg("sweep", "simulate", model, *options, "--costs", costs, "--sweep", "--best", best)
    device = json.loads(costs.read_text())["name"]
    report.add("## Prediction", f"Calibrated on {device}, with assumed rates for its links.", sweep["verdict"])
    return sweep


def compare(report, model, options, costs, ranking):
    layouts, load_kind = best_of_each_kind(ranking), ranking[0]["load"]
    levels = loads_around([each["met"] for each in layouts.values() if each["met"]], load_kind)
    rows, goodputs = [], {}
    report.add("## Measurement")
    for kind, layout in layouts.items():
        flags = [*layout["flags"], f"--{load_kind}", ",".join(map(str, levels))]
        report.add(f"The {kind} layout is `{shlex.join(layout['flags'])}`.")
        predicted = report.disagg(f"{kind}-predicted", "simulate", model, *options, *flags, "--costs", costs)["runs"]
        measured = report.disagg(f"{kind}-measured", "bench", model, *options, *flags)["runs"]
        rows += [comparison_row(load_kind, *pair) for pair in zip(measured, predicted, strict=False)]
        goodputs[kind] = [max(run["goodput"]["requests_per_s"] for run in runs) for runs in (measured, predicted)]
        if any(run["error"] or run["failed"] for run in measured):
            report.problems.append(f"The {kind} layout had failures: see {kind}-measured.json.")
    best = " and ".join("{:.3g} ({:.3g}) {}".format(*each, kind) for kind, each in goodputs.items())
    report.add("Each figure is measured, with its prediction in brackets.", markdown_table(rows))
    report.add(f"The highest goodput, in requests a second, is {best}.")


def main():
    parser = argparse.ArgumentParser(
        "scripts/multi-gpu-report",
        description=__doc__,
        epilog="Other options go to `disagg bench` and `disagg simulate`, such as --workload or --load-format dummy. "
        f"The defaults are {' '.join(DEFAULT_WORKLOAD + DEFAULT_SLOS)}. CUDA_VISIBLE_DEVICES chooses the GPUs.",
        allow_abbrev=False,
    )
    parser.add_argument("model", help="a hub name or a folder; it must come first")
    parser.add_argument("--output", type=Path, default=Path("disagg-report"), help="a new folder for the results")
    parser.add_argument("--no-tests", action="store_true", help="only measure")
    arguments, given = parser.parse_known_args()
    try:
        arguments.output.mkdir(parents=True)
    except OSError as error:
        parser.error(f"cannot create {arguments.output}: {error.strerror}. Give a new folder as --output.")

    num_gpus = len(apply_visible_devices(local_node(), os.environ).gpus)
    has_workload = any(word.partition("=")[0] == "--workload" for word in given)
    options = [*(["--num-gpus", str(num_gpus)] if num_gpus else []), *DEFAULT_SLOS]
    options += given if has_workload else DEFAULT_WORKLOAD + given
    report = Report(arguments.output)
    report.add(f"# {arguments.model} on {f'{num_gpus} GPU(s)' if num_gpus else 'the CPU'}")
    costs = report.folder / "costs.json"
    # If these two fail, the model or an option is probably wrong, so the run ends without the long tests.
    report.disagg(costs.stem, "calibrate", arguments.model)
    sweep = predict(report, arguments.model, options, costs)
    try:
        compare(report, arguments.model, options, costs, sweep["ranking"])
    except Failed as error:
        report.problems.append(str(error))
    run_doctor(report)
    if not arguments.no_tests:
        run_tests(report)
    if report.problems:
        report.add("## Problems", *report.problems)
    print(f"\n{report.path.read_text()}This report is {report.path}.")
    sys.exit(bool(report.problems))


if __name__ == "__main__":
    try:
        main()
    except (Refused, Failed) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
