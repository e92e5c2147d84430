import os
import signal
import subprocess
import sys
from dataclasses import replace

import psutil
import pytest

from launcher.processes import ProcessId, ProcessTree, make_own_logs_private
from launcher.ray.connection import PrivateRay
from tests.deployments import ROOT, environment, eventually, survivors
from topology.errors import Refused

# A child, and a grandchild that has left its parent and its session, both deaf to SIGTERM.
TREE = ["bash", "-c", "trap '' TERM; (setsid sleep 1001 &); sleep 1002; true"]


def grown_tree(pid):
    def tree():
        below = psutil.Process(pid).children(recursive=True)
        try:
            names = [each.name() for each in survivors(below)]
        except psutil.NoSuchProcess:  # the subshell has just ended
            return None
        return below if names.count("sleep") == 2 else None

    return eventually(tree)


def test_close_ends_the_whole_tree_and_spares_a_lookalike(tmp_path):
    with subprocess.Popen(["sleep", "1001"]) as neighbour:
        started = ProcessTree(TREE, os.environ, scratch=tmp_path)
        tree = grown_tree(started.subreaper.pid)
        started.close()
        spared = neighbour.poll() is None
        neighbour.kill()
    assert spared and not survivors(tree) and not tmp_path.exists()


def test_the_tree_ends_when_its_owner_is_killed():
    code = f"from launcher.processes import *; import os; started = ProcessTree({TREE}, os.environ); input()"
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, cwd=ROOT) as owner:
        tree = grown_tree(owner.pid)
        owner.kill()
    assert eventually(lambda: not survivors(tree))


@pytest.mark.parametrize("victim", ["subreaper", "guard"])
def test_the_tree_ends_when_the_subreaper_or_its_guard_is_killed(tmp_path, victim):
    started = ProcessTree(TREE, os.environ, scratch=tmp_path)
    tree = grown_tree(started.subreaper.pid)
    subreaper = psutil.Process(started.subreaper.pid)
    (subreaper if victim == "subreaper" else subreaper.parent()).kill()
    eventually(lambda: not survivors(tree), seconds=20)
    started.close()
    assert not tmp_path.exists() and started.exit_status


def test_a_process_can_make_its_own_logs_on_a_cluster_private(tmp_path):
    own, other = tmp_path / f"worker-a1-01-{os.getpid()}.err", tmp_path / "raylet.err"
    with own.open("w"), other.open("w"):
        for path in (own, other):
            path.chmod(0o644)
        make_own_logs_private()
    assert [path.stat().st_mode & 0o777 for path in (own, other)] == [0o600, 0o644]


def test_the_commands_end_is_reported_and_takes_its_orphans_along(tmp_path):
    with (tmp_path / "out").open("wb") as output:
        started = ProcessTree(["bash", "-c", "sleep 1000 & echo $!; exit 7"], os.environ, output)
        missing = ProcessTree(["/no/such/program"], os.environ, subprocess.DEVNULL)
    assert eventually(lambda: started.exit_status) == 7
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


def test_the_operators_commands_import_nothing_slow(tmp_path):
    code = """
import sys
from contextlib import suppress
from launcher.cli import main
for name in ("status", "logs", "wake", "down"):
    sys.argv = ["disagg", name]
    with suppress(SystemExit):
        main()
print(*sys.modules)
"""
    env = environment({"XDG_STATE_HOME": str(tmp_path)})
    modules = subprocess.check_output([sys.executable, "-c", code], env=env, text=True).split()
    assert "launcher.supervisor.record" in modules
    assert not {"ray", "torch", "transformers", "numpy", "launcher.planning"} & set(modules)


def test_the_launchers_ray_folder_does_not_hide_ray_from_a_script():
    arguments = ["plan", "--address", "not an address"]  # which is refused only after Ray has been imported
    script = [sys.executable, ROOT / "launcher/__main__.py", *arguments]
    done = subprocess.run(script, env=environment(), capture_output=True, text=True)
    assert done.returncode == 2 and "is not HOST:PORT" in done.stderr


def test_a_folder_that_ray_cannot_use_is_refused_before_it_starts(tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path / "missing"))
    with pytest.raises(Refused, match=r"Cannot write to .*missing.* RAY_TMPDIR"):
        PrivateRay((), False, tmp_path / "ray.log")
