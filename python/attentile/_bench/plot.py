"""The benchmark's results as bar charts. This is the only module that needs matplotlib."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from attentile._bench.case import OURS
from attentile._bench.report import Table


def save(tables: Sequence[Table], machine: str, path: Path) -> None:
    heights = [1 + len(table.rows) * (0.2 + 0.08 * len(table.others)) for table in tables]
    figure = Figure(figsize=(10, sum(heights) + 0.5), layout="constrained")
    figure.suptitle(machine, fontsize="medium")
    grid = figure.add_gridspec(len(tables), 1, height_ratios=heights)
    # A contender keeps its colour from one chart to the next.
    names = list(dict.fromkeys([OURS, *(name for table in tables for name in table.others)]))
    for index, table in enumerate(tables):
        _draw(figure.add_subplot(grid[index]), table, names)
    figure.savefig(path, dpi=130)


def _draw(axes: Axes, table: Table, colour_order: list[str]) -> None:
    units = table.units
    names = [OURS, *table.others]
    thickness = 0.85 / len(names)
    for slot, name in enumerate(names):
        rates = []
        for row in table.rows:
            seconds = row.outcomes[name].seconds if name in row.outcomes else None
            rates.append(row.operations / seconds / units.operations if seconds else 0)
        places = [index + (slot - (len(names) - 1) / 2) * thickness for index in range(len(rates))]
        axes.barh(places, rates, thickness, label=name, color=f"C{colour_order.index(name)}")
    axes.set_yticks(range(len(table.rows)), [row.case for row in table.rows], fontsize="small")
    axes.set(title=table.title, xlabel=units.rate, ylim=(len(table.rows) - 0.5, -0.5))
    axes.set_axisbelow(True)
    axes.grid(axis="x", alpha=0.3)
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
