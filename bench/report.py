"""Turns the lines that bench/race has collected into tables, and into the README's chart."""

import argparse
import statistics
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple


class Result(NamedTuple):
    table: str
    peer: str
    row: str
    size: int
    micros: float
    ratio: float

    @classmethod
    def parse(cls, line: str) -> "Result":
        table, peer, rest = line.split(";")
        row, size, _, micros, ratio = rest.split()
        return cls(table, peer, row, int(size), float(micros), float(ratio))


def name_size(size: int) -> str:
    power = (size.bit_length() - 1) // 10
    return f"{size / 1024**power:g} {('B', 'KiB', 'MiB', 'GiB')[power]}"


def print_table(title: str, results: list[Result]) -> None:
    """Each ratio is against the closest peer."""
    rows: dict[str, dict[int, Result]] = defaultdict(dict)
    for result in sorted(results, key=lambda result: -result.ratio):
        rows[result.row][result.size] = result
    sizes = sorted({result.size for result in results})
    print(f"\n| {title} | {' | '.join(map(name_size, sizes))} | Geometric mean |")
    print("|---" * (len(sizes) + 2) + "|")
    for row in dict.fromkeys(result.row for result in results):
        ratios = [rows[row][size].ratio for size in sizes]
        cells = [f"{ratio:.2f}" for ratio in [*ratios, statistics.geometric_mean(ratios)]]
        print(f"| {row} | {' | '.join(cells)} |")
        if title == "sweep":
            print(
                f"| its microseconds | {' | '.join(f'{rows[row][s].micros:g}' for s in sizes)} | |"
            )


def draw(results: list[Result], path: Path) -> None:
    """Times from separate runs do not compare, so all are scaled to our ordinary row."""
    from matplotlib import pyplot

    sizes = sorted({result.size for result in results})
    ratios = {(result.peer, result.row, result.size): result.ratio for result in results}
    peers = sorted({result.peer for result in results})
    ours = {
        size: statistics.median(r.micros for r in results if (r.row, r.size) == ("ordinary", size))
        for size in sizes
    }
    lines = {peer: [ratios[peer, "ordinary", size] for size in sizes] for peer in peers}
    own = {
        "Unisono": "ordinary",
        "Unisono, symmetric memory": "symmetric",
        "Bare loop, no checks": "bare-loop",
    }
    for label, row in own.items():
        lines[label] = [
            statistics.median(
                ratios[peer, "ordinary", size] / ratios[peer, row, size] for peer in peers
            )
            for size in sizes
        ]

    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "race"})
    figure, (times, relative) = pyplot.subplots(1, 2, figsize=(10, 4), layout="constrained")
    colors = [*["#b07aa1", "#e15759", "#f28e2b"][: len(peers)], "#1f5fbf", "#17a589", "#555555"]
    for (label, factors), color in zip(lines.items(), colors, strict=True):
        style = {"color": color, "marker": "o", "markersize": 3, "linewidth": 1.2}
        style |= {"linewidth": 2.4} if label.startswith("Unisono") else {}
        style |= {"linestyle": "--"} if label.startswith("Bare") else {}
        times.plot(
            sizes, [ours[s] * f for s, f in zip(sizes, factors, strict=True)], label=label, **style
        )
        relative.plot(sizes, factors, **style)
    for axes, label in ((times, "microseconds a call"), (relative, "time, relative to Unisono")):
        axes.set(xscale="log", yscale="log", ylabel=label)
        axes.set_xticks(sizes, map(name_size, sizes))
        axes.yaxis.set_major_formatter("{x:,g}")
        axes.minorticks_off()
        axes.grid(color="#e4e4e4")
        axes.spines[["top", "right"]].set_visible(False)
    relative.set_yticks([0.25, 0.5, 1, 2, 4, 8])
    times.legend(frameon=False)
    figure.suptitle("f32 all-reduce on 2 cores: lower is faster")
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("--chart", type=Path)
    arguments = parser.parse_args()
    tables = defaultdict(list)
    for result in map(Result.parse, arguments.results.read_text().splitlines()):
        tables[result.table].append(result)
    for title, results in tables.items():
        print_table(title, results)
    if arguments.chart:
        draw(tables["against MPI"], arguments.chart)


if __name__ == "__main__":
    main()
