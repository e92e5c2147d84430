"""The plots of `disagg bench --plot`. matplotlib is slow to import, so it is imported inside the functions."""

from collections.abc import Sequence
from io import BytesIO
from math import nan
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from launcher.bench.runner import BenchResult, latencies_ms
from launcher.harness import write_file

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Panel(NamedTuple):
    title: str
    unit: str
    keys: tuple[str, ...]  # path to the plotted value in a run's summary


LATENCY_PANELS = {"first_token": "TTFT", "gap": "Inter-token latency", "end_to_end": "End-to-end latency"}
GOODPUT = Panel("Goodput", "requests/s", ("goodput", "requests_per_s"))
SLO_ATTAINMENT = Panel("SLO attainment", "", ("good_share",))
THROUGHPUT = Panel("Throughput", "output tokens/s", ("output_tokens_per_s",))
TTFT = Panel("TTFT, p99", "ms", ("first_token_ms", "p99"))
WORST_ITL = Panel("Worst ITL per request, p99", "ms", ("worst_gap_ms", "p99"))
MAX_CURVES = 10


def plot_distributions(results: Sequence[BenchResult], path: Path, title: str) -> None:
    """Plots the CDF of each latency, for runs at a single load level. `results` is sorted best first."""
    from matplotlib.ticker import PercentFormatter

    figure = _new_figure()
    panels = dict(zip(LATENCY_PANELS, figure.subplots(1, len(LATENCY_PANELS), sharey=True), strict=True))
    for index, result in enumerate(_deployments_to_show(results)):
        label = _label(result.name, num_failed=len(result.traces) - len(result.succeeded))
        latencies = latencies_ms(result.succeeded)
        for name, panel in panels.items():
            if latencies[name]:
                panel.ecdf(latencies[name], label=label if name == "first_token" else None, **_style(index, result))
    for name, panel in panels.items():
        panel.set(title=LATENCY_PANELS[name], xlabel="ms", xlim=(0, None))
        panel.yaxis.set_major_formatter(PercentFormatter(1))
    panels["first_token"].set_ylabel("percentile")
    _save(figure, path, title)


def plot_curves(results: Sequence[BenchResult], summaries: Sequence[dict[str, Any]], path: Path, title: str) -> None:
    """Plots goodput (or throughput, if no SLO is set) and p99 latencies against the load."""
    from matplotlib.ticker import PercentFormatter

    load = results[0].load.kind
    scores = (GOODPUT, SLO_ATTAINMENT) if summaries[0]["goodput"] else (THROUGHPUT,)
    panels = (*scores, TTFT, WORST_ITL)
    figure = _new_figure()
    for panel, axes in zip(panels, figure.subplots(1, len(panels)), strict=True):
        for index, result in enumerate(_deployments_to_show(results)):
            runs = [summary for summary in summaries if summary["name"] == result.name and not summary["error"]]
            runs.sort(key=lambda run: run[load])
            label = _label(result.name, num_failed=sum(run["failed"] for run in runs)) if panel is panels[0] else None
            points = [run[load] for run in runs], [_look_up(run, panel.keys) for run in runs]
            axes.plot(*points, marker="o", clip_on=False, label=label, **_style(index, result))
        axes.set(title=panel.title, ylabel=panel.unit, xlabel="requests/s" if load == "rate" else load)
        axes.set(xlim=(0, None), ylim=(0, 1 if panel is SLO_ATTAINMENT else None))
        if panel is SLO_ATTAINMENT:
            axes.yaxis.set_major_formatter(PercentFormatter(1))
    _save(figure, path, title)


def plot_capacities(bars: Sequence[tuple[str, float, bool]], unit: str, path: Path, title: str) -> None:
    """Each bar has a deployment's name, the highest load that meets the SLOs, and whether it is colocated."""
    figure = _new_figure()
    figure.set_figheight(1.8 + 0.25 * len(bars))
    axes = figure.subplots()
    for label, wanted in (("disaggregated", False), ("colocated", True)):
        loads = {row: load for row, (_, load, is_colocated) in enumerate(bars) if is_colocated == wanted}
        axes.barh(list(loads), list(loads.values()), label=label)
    axes.set_yticks(range(len(bars)), [name for name, *_ in bars])
    axes.set(xlabel=f"highest load within the SLOs, in {unit}", ylim=(len(bars) - 0.5, -0.5))
    _save(figure, path, title)


def _look_up(summary: Any, keys: tuple[str, ...]) -> float:
    for key in keys:
        summary = summary[key]
        if summary is None:
            return nan
    return float(summary)


def _deployments_to_show(results: Sequence[BenchResult]) -> list[BenchResult]:
    """One result per deployment. A long sweep is cut to its best deployments, plus the best colocated one."""
    best_runs: dict[str, BenchResult] = {}
    for result in results:
        best_runs.setdefault(result.name, result)
    baseline = next((result for result in results if result.server.config.colocated), None)
    return [result for index, result in enumerate(best_runs.values()) if index < MAX_CURVES - 1 or result is baseline]


def _label(name: str, num_failed: int) -> str:
    text = name.replace("$", r"\$")  # or matplotlib would read it as a formula
    return f"{text} ({num_failed} failed)" if num_failed else text


def _style(index: int, result: BenchResult) -> dict[str, Any]:
    return {"color": f"C{index}", "linestyle": "--" if result.server.config.colocated else "-"}


def _new_figure() -> "Figure":
    from matplotlib.figure import Figure

    return Figure(figsize=(12, 4.5), layout="constrained")


def _save(figure: "Figure", path: Path, title: str) -> None:
    figure.suptitle(title, parse_math=False)
    for panel in figure.axes:
        panel.grid(alpha=0.3)
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    image = BytesIO()
    figure.savefig(image, format=path.suffix[1:].lower(), dpi=120)
    write_file(path, image.getvalue())
