"""The ranks draw the rows of a picture in turn, and rank 0 gathers and prints them.

It is a port of mpi4py's `demo/mandelbrot/mandelbrot.py`, and comments name that program's calls.

    unisono run -n 4 python examples/python/mandelbrot.py
"""

import sys
import time

import numpy as np
from numpy.typing import NDArray

import unisono

SHADES = " .:-=+*#%@"


def draw(rows: NDArray[np.float64], columns: NDArray[np.float64]) -> NDArray[np.int32]:
    """For each point, for how many steps it stays near 0."""
    points = columns + 1j * rows[:, np.newaxis]
    values, steps = np.zeros_like(points), np.zeros(points.shape, np.int32)
    for _ in range(3 * (len(SHADES) - 1)):
        near = abs(values) <= 2
        values[near] = values[near] ** 2 + points[near]
        steps += near
    return steps


with unisono.connect() as comm:  # MPI.COMM_WORLD
    start, is_root = time.perf_counter(), comm.rank == 0
    axes = {"rows": (-1.2, 1.2, 25), "columns": (-2, 0.7, 78)} if is_root else None
    axes = comm.broadcast_object(axes, root=0)  # Bcast, of the floats and then of the ints
    rows, columns = (np.linspace(*axis) for axis in axes.values())
    own = draw(rows[comm.rank :: comm.size], columns)

    # Gather of the counts, and Gatherv of the row numbers and of the rows. Here the blocks are
    # views of the picture, which may be uneven and strided.
    picture = np.zeros((len(rows), len(columns)), np.int32)
    blocks = [picture[rank :: comm.size] for rank in range(comm.size)] if is_root else None
    comm.gather(own, blocks, root=0)

    if seconds := comm.gather_object(time.perf_counter() - start, root=0):  # gather
        for line in picture:
            print("".join(SHADES[steps // 3] for steps in line))
        print(f"The ranks took {min(seconds):.3f} to {max(seconds):.3f} s", file=sys.stderr)
