#!/usr/bin/env python3
"""Draws one row of a log that speed.py wrote, for a light page or a dark one."""

from __future__ import annotations

import argparse
import importlib
import json
import math
from pathlib import Path
from typing import Any

from path_rows import named
from programs import Figures
from request_rows import wire_us
from sampling import median

#: Each has a contrast of over 4 to 1 with white, and with GitHub's dark background.
GREY, BLUE = "#737b85", "#2f77e0"

STYLE = {
    "svg.fonttype": "none",
    # With a salt and no date, the same log gives the same file.
    "svg.hashsalt": "fanrail",
    "font.sans-serif": ["Helvetica", "Arial", "DejaVu Sans"],
    "savefig.transparent": True,
    "legend.frameon": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    **dict.fromkeys(
        ["text.color", "axes.edgecolor", "axes.labelcolor", "xtick.color", "ytick.color"], GREY
    ),
}

PATH_STYLES = {"direct": "s--", "packed": "^:", "auto": "o-"}
PEERS = {"nixl-efa": "NIXL", "mooncake-efa": "Mooncake"}
REQUEST_MIB = 5, 40, 320

#: The only size of page at which the other libraries are timed.
PAGE = "8192"


def bandwidth(figure: Any, medians: dict[str, Figures]) -> None:
    sizes = [key for key in medians["auto"] if key.isdigit()]
    figure.set_size_inches(8, 4)
    axes = figure.subplots()
    for path, style in PATH_STYLES.items():
        axes.plot(list(map(int, sizes)), [medians[path][it] for it in sizes], style, label=path)
    axes.axhline(400, color=GREY, linewidth=0.8, label="line rate")
    axes.set_xscale("log", base=2)
    axes.set_xticks(list(map(int, sizes)), list(map(named, sizes)))
    axes.set(xlabel="Page size", ylabel="Gbps", ylim=(0, 420))
    axes.set_title("Scattered GPU pages, one GPU, four emulated 100 Gbps NICs")
    axes.legend(loc="lower right")


def milliseconds(us: float) -> str:
    """With two significant digits or more."""
    return f"{us / 1e3:.{max(0, 4 - math.floor(math.log10(us)))}f} ms"


def requests(figure: Any, medians: dict[str, Figures]) -> None:
    figure.set_size_inches(8, 2.3)
    figure.suptitle(f"Time of one request in {named(PAGE)} pages, over four emulated 100 Gbps NICs")
    panels = figure.subplots(1, len(REQUEST_MIB), sharey=True)
    for axes, mib in zip(panels, REQUEST_MIB, strict=True):
        times = {"The wire alone": wire_us(mib), "fanrail": medians["fanrail"][f"{PAGE} {mib}"]}
        times |= {name: medians[it][str(mib)] for it, name in PEERS.items()}
        bars = axes.barh(list(times), list(times.values()), height=0.62, color=GREY)
        labels = axes.bar_label(bars, list(map(milliseconds, times.values())), padding=4)
        bars[0].set(fill=False, edgecolor=GREY, linewidth=0.8)
        bars[1].set(facecolor=BLUE)
        labels[1].set(color=BLUE, weight="bold")
        axes.set(xticks=[], xlim=(0, 1.4 * max(times.values())))
        axes.set_title(f"{mib} MiB", loc="left", size="medium", weight="bold")
        axes.spines[:].set_visible(False)
        axes.tick_params(length=0)
    panels[0].invert_yaxis()
    panels[0].get_yticklabels()[1].set(color=BLUE, weight="bold")
    figure.supxlabel("Shorter is better. Each size has its own scale.", size="small")


PLOTS = {"packed-gpu": bandwidth, "requests": requests}


def medians_of(log: Path, row: str) -> dict[str, Figures]:
    """By contender. Each figure is the median of the runs that have it."""
    runs: dict[str, dict[str, list[float]]] = {}
    for record in map(json.loads, log.read_text().splitlines()):
        if record.pop("row") == row:
            figures = runs.setdefault(record.pop("contender"), {})
            for key, value in record.items():
                if not math.isnan(value):
                    figures.setdefault(key, []).append(value)
    return {name: {key: median(it) for key, it in got.items()} for name, got in runs.items() if got}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("log", type=Path)
    parser.add_argument("picture", type=Path, help="its ending gives the format")
    parser.add_argument("--row", choices=PLOTS, default="packed-gpu", help="default: %(default)s")
    args = parser.parse_args()

    plt = importlib.import_module("matplotlib.pyplot")
    plt.rcParams.update(STYLE)
    figure = plt.figure(layout="constrained")
    try:
        PLOTS[args.row](figure, medians_of(args.log, args.row))
    except KeyError as missing:
        parser.error(f"{args.log} holds no whole run of the row {args.row}: {missing} is missing")
    figure.savefig(args.picture, metadata={"Date": None} if args.picture.suffix == ".svg" else None)


if __name__ == "__main__":
    main()
