"""Summaries as text."""

from collections.abc import Iterator, Sequence

from launcher.bench.verdict import Summary
from launcher.text import table
from topology.inventory import format_size

LATENCIES = {"first_token": "first token", "second_token": "second token", "gap": "gap", "end_to_end": "end to end"}


def details(summary: Summary) -> str:
    lines = [
        f"{summary['name']}: {summary['succeeded']} requests succeeded and {summary['failed']} failed, "
        f"in {summary['seconds']:.1f} s",
        *_failures(summary),
    ]
    if not summary["succeeded"]:
        return "\n".join(lines)
    spreads = {title: summary[f"{name}_ms"] for name, title in LATENCIES.items()}
    spreads |= {f"  {stage}": spread for stage, spread in summary["stages_ms"].items()}
    rows = [
        {"ms": title} | {name: f"{ms:.1f}" for name, ms in spread.items()}
        for title, spread in spreads.items()
        if spread
    ]
    lines += [
        *table(rows),
        f"Throughput: {summary['requests_per_s']:.2f} requests/s, "
        f"{summary['output_tokens_per_s']:.1f} output tokens/s, {summary['prompt_tokens_per_s']:.0f} prompt tokens/s",
    ]
    if goodput := summary["goodput"]:
        met = f"{goodput['requests']} of {summary['requests']} met the limits"
        lines.append(f"Goodput: {goodput['requests_per_s']:.2f} requests/s ({met})")
    if counters := summary["counters"]:
        lines.append(
            f"KV moved: {format_size(counters['kv_bytes_sent'])}, {counters['kv_tokens_received']} tokens. "
            f"Prompt tokens: {counters['prompt_tokens_computed']} computed, {counters['prompt_tokens_cached']} cached"
        )
    return "\n".join(lines)


def comparison(summaries: Sequence[Summary]) -> str:
    failures = [f"{summary['name']}: {line}" for summary in summaries for line in _failures(summary)]
    return "\n".join([*table(list(map(_row, summaries))), *failures])


def _row(summary: Summary) -> dict[str, str]:
    row = {"deployment": summary["name"], "output tokens/s": f"{summary['output_tokens_per_s']:.1f}"}
    if summary["goodput"]:
        row["goodput/s"] = f"{summary['goodput']['requests_per_s']:.2f}"
    for title, spread in (("first", summary["first_token_ms"]), ("gap", summary["gap_ms"])):
        row |= {f"{title} {each}": f"{spread[each]:.1f} ms" if spread else "-" for each in ("p50", "p99")}
    return row | {"failed": "run" if summary["error"] else str(summary["failed"])}


def _failures(summary: Summary) -> Iterator[str]:
    if summary["error"]:
        yield f"The run failed: {summary['error']}"
    for key, when in (("errors", ""), ("warm_up_errors", " in the warm-up")):
        errors = list(summary[key].items())
        yield from (f"{count} failed{when}: {error}" for error, count in errors[:5])
        if others := sum(count for _, count in errors[5:]):
            yield f"{others} failed{when} in other ways, which --output lists"
