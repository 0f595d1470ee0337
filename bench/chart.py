#!/usr/bin/env python3
"""Draws the training-step chart from the benchmarks' JSON.

scripts/bench ssd/step ssd/read/disk --benchmark_out=steps.json
bench/chart.py steps.json
"""

import argparse
import json
import sys
from pathlib import Path

Figures = dict[str, dict[str, float]]

SHARES = ["100%", "10%", "1%"]
PANELS = {
    "warm": "Page cache warm: the disk is taken out",
    "direct": "Direct I/O: every miss reads the disk",
}
SERIES = [
    ("memory", "no SSD tier, all rows in memory", "#9aa0a6"),
    ("log", "log engine", "#d9480f"),
    ("rocksdb", "RocksDB engine", "#1c6dd0"),
]
WIDTH, HEIGHT = 880, 410
TOP, BASE = 125, 325
BAR = 36


def parse(output: str) -> Figures:
    """Maps each case, such as ssd/step/warm/10%, to its figures: the median of any repetitions."""
    return {
        run["run_name"].partition("/iterations:")[0]: run
        for run in json.loads(output)["benchmarks"]
        if run.get("aggregate_name", "median") == "median"
    }


def text(x: float, y: float, words: str, anchor: str = "middle", style: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" {style}>{words}</text>'


def box(x: float, y: float, width: float, height: float, color: str) -> str:
    size = f'width="{width:.1f}" height="{height:.1f}"'
    return f'<rect x="{x:.1f}" y="{y:.1f}" {size} fill="{color}"/>'


def draw(cases: Figures) -> str:
    rates = {
        (mode, share, series): cases[f"ssd/step/{mode}/{share}"][f"{series}_keys_per_s"] / 1e6
        for mode in PANELS
        for share in SHARES
        for series, _, _ in SERIES
    }
    scale = (BASE - TOP) / max(rates.values())
    title = "Training step (lookup + Adagrad, dim 64, Zipf 1.05), million keys a second"
    parts = [box(0, 0, WIDTH, HEIGHT, "#ffffff"), text(20, 28, title, "start", 'font-size="17"')]
    for x, (_, label, color) in zip((20, 290, 420), SERIES, strict=True):
        parts += [box(x, 45, 13, 13, color), text(x + 19, 56, label, "start")]
    for panel, (mode, heading) in enumerate(PANELS.items()):
        left = 20 + panel * 430
        parts.append(text(left + 205, 92, heading, style='font-weight="bold"'))
        parts.append(box(left, BASE, 410, 1, "#5f6368"))
        for group, share in enumerate(SHARES):
            start = left + 15 + group * 136
            for place, (series, _, color) in enumerate(SERIES):
                rate = rates[mode, share, series]
                x, y = start + place * BAR, BASE - rate * scale
                parts.append(box(x, y, BAR - 3, rate * scale, color))
                parts.append(text(x + BAR / 2 - 1, y - 5, f"{rate:.{1 if rate >= 1 else 2}f}"))
            parts.append(text(start + 1.5 * BAR, BASE + 19, share))
        parts.append(text(left + 205, BASE + 39, "share of the rows that the host tier holds"))
    disk = cases["ssd/read/disk"]["reads_per_s"]
    note = f"The disk alone gives {disk:,.0f} random 4 KiB reads a second."
    parts.append(text(20, HEIGHT - 15, note, "start"))
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {HEIGHT}" width="{WIDTH}" '
        'font-family="sans-serif" font-size="13" fill="#202124">'
    )
    return "\n".join([head, f"<title>{title}</title>", *parts, "</svg>", ""])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("output", type=Path, help="the file that --benchmark_out named")
    default = Path(__file__).resolve().parent.parent / "docs" / "steps.svg"
    parser.add_argument("chart", type=Path, nargs="?", default=default, help="docs/steps.svg")
    arguments = parser.parse_args()
    try:
        arguments.chart.write_text(draw(parse(arguments.output.read_text())))
    except KeyError as missing:
        sys.exit(f"{arguments.output} lacks {missing}; run all of ssd/step, and ssd/read/disk")
    except json.JSONDecodeError:
        sys.exit(
            f"{arguments.output} is not JSON; write it with scripts/bench --benchmark_out=FILE"
        )
    except OSError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
