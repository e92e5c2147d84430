"""Draws the distribution of each latency, with a curve for each deployment."""

from collections.abc import Sequence
from io import BytesIO
from pathlib import Path

from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from launcher.bench.measurement import Measurement
from launcher.bench.summary import latencies_ms
from launcher.measuring.output import write_file

PANELS = {"first_token": "First token", "gap": "Gap between tokens", "end_to_end": "End to end"}
MOST_CURVES = 10


def plot(results: Sequence[Measurement], path: Path) -> None:
    """Of a long sweep, draws the first few and the first colocated one: give the best first."""
    baseline = next((result for result in results if result.target.config.colocated), None)
    shown = [result for index, result in enumerate(results) if index < MOST_CURVES - 1 or result is baseline]
    figure = Figure(figsize=(12, 4.5), layout="constrained")
    panels = dict(zip(PANELS, figure.subplots(1, len(PANELS), sharey=True), strict=True))
    for index, result in enumerate(shown):
        failed = len(result.traces) - len(result.succeeded)
        label = result.name.replace("$", r"\$") + (f" ({failed} failed)" if failed else "")  # not mathematics
        style = {"color": colormaps["tab10"](index), "linestyle": "--" if result.target.config.colocated else "-"}
        latencies = latencies_ms(result.succeeded)
        for name, panel in panels.items():
            if latencies[name]:
                panel.ecdf(latencies[name], label=label if name == "first_token" else None, **style)
    for name, panel in panels.items():
        panel.set(title=PANELS[name], xlabel="ms", xlim=(0, None))
        panel.yaxis.set_major_formatter(PercentFormatter(1))
        panel.grid(alpha=0.3)
    panels["first_token"].set_ylabel("at or below")
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(image := BytesIO(), format=path.suffix[1:].lower(), dpi=120)
    write_file(path, image.getvalue())
