"""Which deployment won, and whether disaggregation beat colocated."""

from collections.abc import Sequence
from typing import Any

from launcher.bench.measurement import Measurement

Summary = dict[str, Any]


def rank(results: Sequence[Measurement], summaries: Sequence[Summary]) -> list[tuple[Measurement, Summary]]:
    """Best first: by goodput if there are limits, then by throughput. A run with any failure does not compete."""
    clean = [(result, summary) for result, summary in zip(results, summaries, strict=True) if result.clean]
    return sorted(clean, key=lambda pair: (_score(pair[1]), pair[1]["output_tokens_per_s"]), reverse=True)


def verdict(ranked: Sequence[tuple[Measurement, Summary]]) -> dict[str, Any]:
    split, colocated = (
        next((summary for result, summary in ranked if result.target.config.colocated == kind), None)
        for kind in (False, True)
    )
    best = ranked[0][1]["name"] if ranked else None
    if not (split and colocated):
        text = f"No {'colocated' if split else 'disaggregated'} run was free of failures, so there is no comparison."
        return {"best": best, "beats_colocated": None, "verdict": text}
    wins = _score(split) > _score(colocated)
    unit = "requests/s within the limits" if split["goodput"] else "output tokens/s"
    text = (
        f"Disaggregation {'beats' if wins else 'does not beat'} colocated here: {split['name']} gives "
        f"{_score(split):g} {unit}, and {colocated['name']} gives {_score(colocated):g}."
    )
    if not split["goodput"]:
        text += " To weigh latency too, give limits such as --max-gap-ms."
    elif not (_score(split) or _score(colocated)):
        text += " No request met the limits, so throughput chose the best."
    return {"best": best, "beats_colocated": wins, "verdict": text}


def _score(summary: Summary) -> float:
    return float(summary["goodput"]["requests_per_s"] if summary["goodput"] else summary["output_tokens_per_s"])
