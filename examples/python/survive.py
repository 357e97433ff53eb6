"""A training loop that loses a rank and finishes.

unisono run -n 4 --max-failures 1 python survive.py
"""

import os
import signal

import numpy as np

import unisono

comm = unisono.connect()
doomed = comm.rank == 0 and comm.size > 1
inputs = np.random.default_rng(comm.rank).normal(size=256)
targets = 3 * inputs
state = np.zeros(2)  # the step, and the slope that is being learnt

while state[0] < 100:
    if doomed and state[0] == 20:
        os.kill(os.getpid(), signal.SIGKILL)
    try:
        gradient = np.array([np.mean((state[1] * inputs - targets) * inputs)])
        comm.all_reduce(gradient, "avg")
        state += 1, -0.1 * gradient[0]
    # A rank that notices first and shrinks may abort the calls of the others.
    except (unisono.PeerLostError, unisono.AbortedError):
        comm = comm.shrink()
        # Some ranks may have finished the step that failed on others, so all take rank 0's state.
        comm.broadcast(state, 0)
        if comm.rank == 0:
            print(f"step {state[0]:g}: going on with the old ranks {comm.parent_ranks}")

if comm.rank == 0:
    print(f"{comm.size} ranks found the slope {state[1]:.2f}")
