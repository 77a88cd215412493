"""Draws the README's table of speeds as docs/speed.svg. Run it when that table changes."""

from pathlib import Path

import matplotlib as mpl
from matplotlib.figure import Figure

ROOT = Path(__file__).parents[1]


def read_rows() -> list[list[str]]:
    section = (ROOT / "README.md").read_text().partition("## Speed")[2].partition("\n## ")[0]
    lines = [line for line in section.splitlines() if line.startswith("|")]
    return [[cell.strip() for cell in line.strip("|").split("|")] for line in lines[2:]]


def main() -> None:
    rows = read_rows()
    figure = Figure(figsize=(7.5, 0.45 * len(rows) + 0.9), layout="constrained")
    axes = figure.subplots()
    for column, name, shift in ((2, "forward", -0.2), (3, "backward", 0.2)):
        bars = {place + shift: float(row[column]) for place, row in enumerate(rows) if row[column]}
        drawn = axes.barh(list(bars), list(bars.values()), height=0.38, label=name)
        axes.bar_label(drawn, fmt="%.2f", padding=2, fontsize=8)
    axes.set_yticks(range(len(rows)), [f"{row[0]}\nagainst {row[1]}" for row in rows], fontsize=8)
    axes.invert_yaxis()
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log")
    axes.set_xlim(left=0.5)
    axes.set_xticks(ticks := [1, 2, 5, 10, 20], map(str, ticks))
    axes.set_xlabel("times as fast as the peer")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    # Text stays text, and the file the same from run to run.
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "attentile"}):
        figure.savefig(ROOT / "docs/speed.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
