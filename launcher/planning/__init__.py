"""From a DeploymentConfig to a ResolvedConfig: every choice made and every check passed, before anything starts."""

from launcher.planning.output import plan_json, plan_table
from launcher.planning.resolution import Planner, ResolvedConfig, resolve

__all__ = ["Planner", "ResolvedConfig", "plan_json", "plan_table", "resolve"]
