from tests.chaos.faults import Faults
from tests.chaos.run import run_chaos


def test_one_fault_of_each_kind_changes_no_token(tiny, tmp_path):
    figures = run_chaos(tiny("llama"), tmp_path, seed=0, faults=5, requests=100, more=["--device", "cpu"])
    assert set(figures["longest wait for a token, s"]) == set(Faults.KINDS)
    assert figures["requests"] >= 100
