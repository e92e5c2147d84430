import os
import signal
import subprocess
import sys
from dataclasses import replace

import psutil

from launcher.processes.identity import ProcessId
from launcher.processes.kept import KeptProcess
from tests.deployments import ROOT, eventually, survivors

# A child, and a grandchild that has left its parent and its session, both deaf to SIGTERM.
TREE = ["bash", "-c", "trap '' TERM; (setsid sleep 1001 &); sleep 1002; true"]


def grown_tree(pid):
    def tree():
        below = psutil.Process(pid).children(recursive=True)
        return below if sum(each.name() == "sleep" for each in survivors(below)) == 2 else None

    return eventually(tree)


def test_close_ends_the_whole_tree_and_spares_a_lookalike(tmp_path):
    with subprocess.Popen(["sleep", "1001"]) as neighbour:
        kept = KeptProcess(TREE, os.environ, scratch=tmp_path)
        tree = grown_tree(kept.keeper.pid)
        kept.close()
        spared = neighbour.poll() is None
        neighbour.kill()
    assert spared and not survivors(tree) and not tmp_path.exists()


def test_the_tree_ends_when_its_owner_is_killed():
    code = f"from launcher.processes.kept import *; import os; kept = KeptProcess({TREE}, os.environ); input()"
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, cwd=ROOT) as owner:
        tree = grown_tree(owner.pid)
        owner.kill()
    assert eventually(lambda: not survivors(tree))


def test_the_commands_end_is_reported_and_takes_its_orphans_along(tmp_path):
    with (tmp_path / "out").open("wb") as output:
        kept = KeptProcess(["bash", "-c", "sleep 1000 & echo $!; exit 7"], os.environ, output)
        missing = KeptProcess(["/no/such/program"], os.environ, subprocess.DEVNULL)
    assert eventually(lambda: kept.exit_status) == 7
    assert not psutil.pid_exists(int((tmp_path / "out").read_text()))
    assert eventually(lambda: missing.exit_status) == 127


def test_a_recycled_pid_is_never_signalled():
    with subprocess.Popen(["sleep", "1000"]) as process:
        current = ProcessId.of(process.pid)
        earlier = replace(current, birth=current.birth + "0")
        earlier.signal(signal.SIGKILL)
        assert current.alive and not earlier.alive
        current.signal(signal.SIGTERM)
        assert current.wait(60)  # though nobody has reaped it yet
    assert process.returncode == -signal.SIGTERM
