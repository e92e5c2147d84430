"""Turns a DeploymentConfig into a ResolvedConfig: fills in defaults, validates and places it before anything starts."""

from launcher.planning.output import plan_json, plan_table
from launcher.planning.resolution import Planner, ResolvedConfig, resolve

__all__ = ["Planner", "ResolvedConfig", "plan_json", "plan_table", "resolve"]
