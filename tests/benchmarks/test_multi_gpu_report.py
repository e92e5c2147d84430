"""The report for the owner of several GPUs, with two CPU instances in their place."""

import json
import subprocess
import sys

import pytest

from launcher.simulate.request_cost import write_model
from tests.deployments import environment

pytestmark = pytest.mark.slow


def run_report(*arguments):
    command = [sys.executable, "-m", "benchmarks.multi_gpu_report", *map(str, arguments)]
    return subprocess.run(command, env=environment({"CUDA_VISIBLE_DEVICES": ""}), capture_output=True, text=True)


def test_it_measures_and_predicts_both_layouts_at_the_same_loads(tmp_path):
    model, output = tmp_path / "model", tmp_path / "report"
    write_model(model, 2, 128)
    options = "--load-format dummy --input-tokens 256 --output-tokens 8 --requests 12 --max-tpot-ms 5000 --no-tests"
    done = run_report(model, "--output", output, *options.split())
    assert done.returncode == 0, done.stdout + done.stderr
    print(done.stdout)
    assert "of KV arrived intact" in (output / "report.md").read_text()
    for kind, name in (("disaggregated", "1 prefill + 1 decode"), ("colocated", "2 colocated")):
        measured, predicted = (
            json.loads((output / f"{kind}-{how}.json").read_text()) for how in ("measured", "predicted")
        )
        assert predicted["predicted"] and not measured["predicted"] and len(measured["runs"]) >= 3
        for real, simulated in zip(measured["runs"], predicted["runs"], strict=True):
            assert (real["name"], real["rate"]) == (name, simulated["rate"])
            goodputs = "{:g} ({:g})".format(
                *(float(f"{run['goodput']['requests_per_s']:.3g}") for run in (real, simulated))
            )
            assert f"| {name} | {real['rate']:g} | {goodputs} |" in (output / "report.md").read_text()


def test_bad_input_gets_an_error_and_no_traceback(tmp_path):
    for arguments, message in (
        (["--output", tmp_path], "Give a new folder as --output"),
        (["--output", tmp_path / "new"], "`disagg calibrate` ended with status 2"),
    ):
        done = run_report(tmp_path / "missing", *arguments)
        assert done.returncode and message in done.stderr and "Traceback" not in done.stderr
