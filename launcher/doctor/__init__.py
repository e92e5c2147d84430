"""`disagg doctor`: checks of this host, and measurements between its GPUs."""

from launcher.doctor.checks import run_checks

__all__ = ["run_checks"]
