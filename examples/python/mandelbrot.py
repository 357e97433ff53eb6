"""A manager hands out the rows of a picture to whichever worker is free.

It does what mpi4py's demo `mandelbrot-master.py` does. Comments show mpi4py's form of each call.

    unisono run -n 4 python examples/python/mandelbrot.py
"""

import numpy as np
from numpy.typing import NDArray

import unisono

SHADES = " .:-=+*#%@"


def draw(row: int, width: int, height: int) -> NDArray[np.int32]:
    """For each point of a row, for how many steps it stays near 0."""
    points = np.linspace(-2, 0.7, width) + 1j * np.linspace(-1.2, 1.2, height)[row]
    values, steps = np.zeros(width, complex), np.zeros(width, np.int32)
    for _ in range(3 * (len(SHADES) - 1)):
        near = abs(values) <= 2
        values[near] = values[near] ** 2 + points[near]
        steps += near
    return steps


def manage(comm: unisono.Communicator, width: int, height: int) -> NDArray[np.int32]:
    picture, rows = np.zeros((height, width), np.int32), iter(range(height))
    for _ in range(height + comm.size - 1):
        worker, row, steps = comm.recv_object(unisono.ANY_SOURCE)  # comm.recv(source=ANY_SOURCE)
        if row is not None:
            picture[row] = steps
        comm.send_object(next(rows, None), worker)  # comm.send(..., dest=worker)
    return picture


def work(comm: unisono.Communicator, width: int, height: int) -> int:
    drawn = 0
    comm.send_object((comm.rank, None, None), 0)
    while (row := comm.recv_object(0)) is not None:
        comm.send_object((comm.rank, row, draw(row, width, height)), 0)
        drawn += 1
    return drawn


with unisono.connect() as world:  # MPI.COMM_WORLD
    if world.size < 2:
        raise SystemExit("this needs a manager and a worker: start it with `unisono run -n 2`")
    size = world.broadcast_object((78, 25) if world.rank == 0 else None, 0)  # comm.bcast(...)
    if world.rank == 0:
        for line in manage(world, *size):
            print("".join(SHADES[steps // 3] for steps in line))
        print(world.reduce(0, root=0), "rows")  # comm.reduce(0, root=0)
    else:
        world.reduce(work(world, *size), root=0)
