"""Draws docs/images/h100.png from the even loads in docs/performance.md: python -m benchmarks.plot"""

import re
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parent.parent / "docs"
COLOURS = ["#c9a227", "#999999", "#1f6fb2"]


def read_table():
    _, section = (DOCS / "performance.md").read_text().split("## Even, greedy loads")
    table = re.search(r"(^\|.*\n)+", section, re.MULTILINE)[0]
    head, _, *rows = ([cell.strip(" *") for cell in line.strip("|").split("|")] for line in table.splitlines())
    return head[1:], {row[0]: [re.findall(r"[\d.]+", cell) for cell in row[1:]] for row in rows}


def main():
    servers, rows = read_table()
    figure = Figure(figsize=(11, 3.4), layout="constrained")
    latency, *loads = figure.subplots(1, 3, width_ratios=[1.4, 1, 1])
    seconds = next(cells for name, cells in rows.items() if name.startswith("second token"))
    for place, (server, colour) in enumerate(zip(servers, COLOURS, strict=True)):
        ratios = [float(ms) / float(base) for ms, base in zip(seconds[place], seconds[1], strict=True)]
        latency.bar([n + 0.25 * (place - 1) for n in range(3)], ratios, 0.25, color=colour, label=server)
        for axes, workload in zip(loads, ("chat", "long"), strict=True):
            rate, gap = map(float, next(cells for name, cells in rows.items() if workload in name)[place])
            axes.scatter(gap, rate, 90, colour)
            axes.set(title=f"{workload}: up and left is better", xlabel="p99 gap, ms", ylabel="tokens/s", xlim=(0, 240))
    latency.set(title="second token, relative to vLLM colocated", xticks=range(3), xticklabels=["1k", "4k", "16k"])
    latency.set_xlabel("prompt tokens")
    latency.legend(fontsize=8)
    figure.savefig(DOCS / "images" / "h100.png", dpi=90)


if __name__ == "__main__":
    main()
