"""Plain text for the terminal: notes, figures and tables."""

import sys

DUMMY_WEIGHTS_NOTE = "The weights are random (--load-format dummy), so every answer is meaningless."


def note(text: str) -> None:
    """Prints on stderr, since stdout may have to hold JSON alone."""
    print(text, file=sys.stderr, flush=True)


def format_link(bytes_per_second: float, path: str | None) -> str:
    return format_rate(bytes_per_second) + (", staged in host memory" if path == "host" else "")


def format_rate(bytes_per_second: float) -> str:
    if bytes_per_second >= 1e9:
        return f"{bytes_per_second / 1e9:.1f} GB/s"
    return f"{bytes_per_second / 1e6:.3g} MB/s"


def table(rows: list[dict[str, str]]) -> list[str]:
    """The lines of a left-aligned table, whose header is the first row's keys."""
    if not rows:
        return []
    header = list(rows[0])
    lines = [header] + [list(row.values()) for row in rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return ["  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]


def first_sentence(text: str) -> str:
    """Without its full stop."""
    return text.partition("\n")[0].partition(". ")[0].rstrip(".")
