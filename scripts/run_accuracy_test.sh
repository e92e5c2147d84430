#!/usr/bin/env bash
# Stands in for vLLM's script of this name, with the same variables and flags: see docs/from-vllm.md.
command -v disagg >/dev/null || { echo "error: disagg is not on PATH. Install it, or activate its environment." >&2; exit 2; }
exec disagg accuracy --script-variables "$@"
