"""Draws docs/images/h100.png from the tables in docs/performance.md: python -m benchmarks.plot"""

import re
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parent.parent / "docs"
COLOURS = {
    "disagg colocated": "#1f6fb2",
    "disagg pair": "#7fb8e6",
    "vLLM colocated": "#999999",
    "vLLM colocated, chunks of 512": "#444444",
    "vLLM pair": "#c9a227",
}


def read_table(heading):
    """The section's first table: for each server, the numbers in each of its cells, by the column's name."""
    _, section = (DOCS / "performance.md").read_text().split(f"## {heading}\n")
    lines = re.search(r"(^\|.*\n)+", section, re.MULTILINE)[0].splitlines()
    (_, *columns), _, *rows = ([cell.strip(" *") for cell in line[1:-1].split("|")] for line in lines)
    return {server: dict(zip(columns, map(numbers_in, cells), strict=True)) for server, *cells in rows}


def numbers_in(cell):
    return [float(number) for number in re.findall(r"[\d.]+", cell.replace(",", ""))]


def main():
    figure = Figure(figsize=(11, 3.6), layout="constrained")
    traffic, *loads = figure.subplots(1, 3, width_ratios=[1.4, 1, 1])
    for server, cells in read_table("Real traffic").items():
        shares = {int(rate): 100 * cell[0] for rate, cell in cells.items() if rate.isdigit() and cell}
        traffic.plot(list(shares), list(shares.values()), "o-", color=COLOURS[server])
    traffic.set(title="real traffic", xlabel="requests a second", ylabel="requests within the SLO, %")

    even_loads = read_table("Even, greedy loads")
    for axes, workload in zip(loads, ("chat", "long"), strict=True):
        for server, cells in even_loads.items():
            rate, itl = next(cell for column, cell in cells.items() if column.startswith(workload))
            axes.scatter(itl, rate, 90, COLOURS[server], label=server)
        axes.set(title=f"{workload}: up and left is better", xlabel="p99 ITL, ms", ylabel="tokens/s", xlim=(0, 240))
    figure.legend(*loads[0].get_legend_handles_labels(), loc="outside lower center", ncols=len(COLOURS), frameon=False)
    figure.savefig(DOCS / "images" / "h100.png", dpi=90)


if __name__ == "__main__":
    main()
