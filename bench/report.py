"""Turns the races' records into tables, the README's chart and docs/performance.md.

A record is a line of `TABLE;LABEL;TEXT`. In a race's record, the label names the peer, and the
text is a line of race.cc's output.
"""

import argparse
import json
import re
import statistics
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from string import Template
from typing import NamedTuple

HEADLINE = "against MPI"

ROW_NAMES = {
    "ordinary": "All-reduce",
    "symmetric": "All-reduce on symmetric memory",
    "threads": "All-reduce among threads",
    "symmetric-in-place": "All-reduce on symmetric memory, in place",
    "threads-in-place": "All-reduce among threads, in place",
    "async": "Async all-reduce, against `MPI_Iallreduce`",
    "overlap": "Async all-reduce, with a sleep before the wait",
    "halo": "Async receive and send, then a wait for both",
    "async-or-blocking": "An async all-reduce and its wait, against a blocking one",
    "halo-or-group": "Async receive and send, against one `group`",
    "own-op": "All-reduce with a plain loop of your own, against `MPI_Op_create`",
    "skewed": "Uneven all-to-all, against `MPI_Alltoallv`",
    "skewed-or-even": "An uneven all-to-all, against an even one",
    "ping-pong": "Send and receive, ping-pong",
    "bare-loop": "A bare loop, for reference",
    "all-gather": "All-gather",
    "reduce-scatter": "Reduce-scatter",
    "all-to-all": "All-to-all",
    "broadcast": "Broadcast, from each root in turn",
    "fixed-broadcast": "Broadcast, from one root",
    "reduce": "Reduce",
    "gather": "Gather",
    "scatter": "Scatter",
    "exchange": "A send and a receive in one `group`",
    "bf16": "`bf16`",
    "f16": "`f16`",
    "unaligned": "Buffers misaligned by 5 to 20 bytes",
    "odd-count": "An odd count",
    "in-place": "In place",
    "torch": "`dist.all_reduce`, against Gloo",
    "torch-async": "The same with `async_op=True`, and its `wait`",
    "pipeline": "A pipeline step of `dist.send` and `dist.recv`, against Gloo",
    "jax": "`lax.psum`, against XLA in one process",
    "experts": "A step with two padded `lax.all_to_all` of 256 tokens, against XLA",
}


class Result(NamedTuple):
    peer: str
    row: str
    size: int
    micros: float
    ratio: float

    @classmethod
    def parse(cls, peer: str, text: str) -> "Result":
        try:
            row, size, _, micros, ratio = text.split()
            return cls(peer, row, int(size), float(micros), float(ratio))
        except ValueError:
            raise SystemExit(f"The race against {peer} printed no result, but: {text}") from None


class Run:
    """The records of one run, by table."""

    def __init__(self, path: Path) -> None:
        self.tables: dict[str, list[tuple[str, str]]] = {}
        for line in path.read_text().splitlines():
            if line.count(";") < 2:
                raise SystemExit(f"{path}: this line is not a record: {line}")
            table, label, text = line.split(";", 2)
            self.tables.setdefault(table, []).append((label, text))
        self.missing = dict(self.tables.get("missing", []))

    def records(self, table: str) -> list[tuple[str, str]]:
        if table not in self.tables:
            raise SystemExit(f"There are no records of '{table}'. Run bench/all to its end.")
        return self.tables[table]

    def texts(self, table: str) -> list[str]:
        return [text for _, text in self.records(table)]

    def results(self, table: str) -> list[Result]:
        """Is empty only for a part that the run names as missing."""
        with_torch = "busy host", "python calls", "objects calls", "gloo-objects calls"
        part = "torch" if table in with_torch else table
        if set(part.split()) & self.missing.keys():
            return []
        return [Result.parse(*record) for record in self.records(table)]


def name_size(size: int) -> str:
    power = (size.bit_length() - 1) // 10
    return f"{size / 1024**power:.4g} {('B', 'KiB', 'MiB', 'GiB')[power]}"


def name_peers(results: list[Result]) -> str:
    *others, last = sorted({result.peer for result in results})
    return f"{', '.join(others)} and {last}" if others else last


def markdown_table(heading: list[str], rows: Iterable[list[str]]) -> str:
    lines = [f"| {' | '.join(cells)} |" for cells in [heading, *rows]]
    return "\n".join([lines[0], "|---" * len(heading) + "|", *lines[1:]])


def bullets(lines: Iterable[str]) -> str:
    return "\n".join(f"- {line}" for line in lines)


def against_fastest(results: list[Result]) -> dict[str, list[Result]]:
    """For each row, by size, the result against the peer that was fastest there."""
    rivals: dict[str, dict[int, list[Result]]] = defaultdict(lambda: defaultdict(list))
    for result in results:
        rivals[result.row][result.size].append(result)
    return {
        row: [min(sizes[size], key=lambda result: result.ratio) for size in sorted(sizes)]
        for row, sizes in rivals.items()
    }


def plain_ratio(ratio: float) -> str:
    return f"{ratio:.2f}"


def page_ratio(ratio: float) -> str:
    """Three digits are more than the noise allows already. A loss is bold."""
    text = f"{ratio:.{2 if ratio < 10 else 1 if ratio < 100 else 0}f}"
    return f"**{text}**" if float(text) < 1 else text


def ratio_table(title: str, results: list[Result], for_page: bool) -> str:
    show = page_ratio if for_page else plain_ratio
    # A table of a framework's calls keeps that framework's names.
    names = ROW_NAMES if all(result.row in ROW_NAMES for result in results) else {}
    rows = []
    for row, best in against_fastest(results).items():
        ratios = [result.ratio for result in best]
        cells = map(show, [*ratios, statistics.geometric_mean(ratios)])
        rows.append([names.get(row, f"`{row}`") if for_page else row, *cells])
    sizes = sorted({result.size for result in results})
    return markdown_table([title, *map(name_size, sizes), "Geometric mean"], rows)


def summary(results: list[Result]) -> str:
    cells = [result for best in against_fastest(results).values() for result in best]
    worst = min(cells, key=lambda result: result.ratio)
    mean = statistics.geometric_mean(result.ratio for result in cells)
    return (
        f"The geometric mean is {mean:.2f}, and {sum(cell.ratio < 1 for cell in cells)} of "
        f"{len(cells)} cells are behind. The worst is {worst.ratio:.2f}: {worst.row} at "
        f"{name_size(worst.size)}."
    )


def example_ratio(run: Run, name: str) -> str:
    """Our speed over Gloo's, from what a program of examples/python/ printed."""
    if set(name.split()) & run.missing.keys():
        return "Not measured"
    output = "\n".join(run.texts(name))
    # decode.py fails by itself if its backends disagree.
    if name == "ddp" and not re.search(r"differ by at most 0$", output, re.MULTILINE):
        raise SystemExit(f"ddp.py trained other weights on Unisono than on Gloo:\n{output}")
    speeds = dict(re.findall(r"^(\w+): ([\d.]+) \w+ a second$", output, re.MULTILINE))
    return page_ratio(float(speeds["unisono"]) / float(speeds["gloo"]))


def vllm_ratio(run: Run, peer: str) -> str:
    """Our speed over the peer's, from what vllm_decode.py printed."""
    lines = [] if "vllm" in run.missing else run.texts("vllm")
    results = {result["collectives"]: result for result in map(json.loads, lines)}
    if peer not in results:
        return "Not measured"
    ours, theirs = results["unisono"], results[peer]
    if ours["tokens"] != theirs["tokens"]:
        raise SystemExit(f"vLLM decoded other tokens on Unisono than on {peer}")
    return page_ratio(ours["tokens_a_second"] / theirs["tokens_a_second"])


def write_page(run: Run, path: Path) -> None:
    def table(*names: str) -> str:
        results = [result for name in names for result in run.results(name)]
        return ratio_table("", results, for_page=True) if results else "Not measured."

    peers = [result for name in (HEADLINE, "hosts", "torch", "jax") for result in run.results(name)]
    facts = [*run.records("machine"), ("Peers", name_peers(peers))]
    facts += [(f"Missing: {part}", why[0].upper() + why[1:]) for part, why in run.missing.items()]
    sweep = run.results("sweep")
    has_hosts = "hosts" not in run.missing
    page = Template(Path(__file__).with_name("performance.md.in").read_text()).substitute(
        machine=markdown_table(["This run", ""], map(list, facts)),
        mpis=name_peers(run.results(HEADLINE)),
        headline=table(HEADLINE),
        summary=summary(run.results(HEADLINE)),
        other_ways=table("other ways"),
        sweep=summary(sweep),
        sweep_sizes=f"{name_size(sweep[0].size)} to {name_size(sweep[-1].size)}",
        four_ranks=table("4 ranks"),
        eight_ranks=table("8 ranks"),
        kernels="\n".join(run.texts("kernels")),
        lists="\n".join(run.texts("lists")),
        types=table("against our own f32"),
        frameworks=table("torch", "jax"),
        torch_calls=table("torch calls"),
        busy=table("busy host"),
        python_calls=table("python calls"),
        objects=table("objects calls"),
        gloo_objects=table("gloo-objects calls"),
        vllm_calls=table("vllm calls"),
        capped=run.texts("capped")[0] if has_hosts else "Not measured.",
        ddp=example_ratio(run, "ddp"),
        decode=example_ratio(run, "decode"),
        hosts_decode=example_ratio(run, "hosts decode"),
        vllm=vllm_ratio(run, "gloo"),
        vllm_own=vllm_ratio(run, "vllm"),
        hosts=table("hosts"),
        encrypted=table("encrypted hosts"),
        delayed=table("delayed hosts"),
        footprint=bullets(run.texts("footprint")) if has_hosts else "Not measured.",
        recovery=bullets(run.texts("recovery")),
    )
    path.write_text(page)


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
    figure.suptitle("f32 all-reduce of fresh data on 2 ranks: lower is faster")
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("--chart", type=Path)
    parser.add_argument("--page", type=Path, help="write this from the records of bench/all")
    arguments = parser.parse_args()
    run = Run(arguments.results)
    if arguments.page:
        write_page(run, arguments.page)
    else:
        for title in run.tables:
            print(f"\n{ratio_table(title, run.results(title), for_page=False)}")
            print(f"\n{summary(run.results(title))}")
    if arguments.chart:
        draw(run.results(HEADLINE) + run.results("other ways"), arguments.chart)


if __name__ == "__main__":
    main()
