"""From a config to a Blueprint: every choice made and every check passed, before anything starts."""

from launcher.planning.blueprint import Blueprint
from launcher.planning.resolution import resolve

__all__ = ["Blueprint", "resolve"]
