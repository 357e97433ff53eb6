"""A training loop that loses a rank, goes on without it, and takes in its replacement.

unisono run -n 4 --max-restarts 1 python survive.py
"""

import os
import signal

import numpy as np

import unisono

STEPS = 100
state = np.zeros(2)  # the step, and the slope that is being learnt
is_replacement = os.environ.get("UNISONO_RESTARTS", "0") != "0"
comm = unisono.join() if is_replacement else unisono.connect()
full_size = int(os.environ.get("UNISONO_SIZE", comm.size))
doomed = comm.rank == 0 and comm.size > 1
inputs = np.random.default_rng(comm.job_rank).normal(size=256)
targets = 3 * inputs


def go_on_with(group: unisono.Communicator) -> unisono.Communicator:
    # Some ranks may have finished the step that failed on others, and a newcomer has no state at
    # all. So all take that of rank 0, which is never a newcomer.
    group.broadcast(state, 0)
    if group.rank == 0:
        print(f"step {state[0]:g}: going on with {group.size} ranks")
    return group


if is_replacement:
    go_on_with(comm)

while state[0] < STEPS:
    if doomed and state[0] == 20:
        os.kill(os.getpid(), signal.SIGKILL)
    try:
        # These steps are far quicker than Python starts, so the last one waits for the replacement.
        is_last = state[0] == STEPS - 1
        if comm.size < full_size and (grown := comm.grow(at_least=int(is_last))):
            comm = go_on_with(grown)
        gradient = np.array([np.mean((state[1] * inputs - targets) * inputs)])
        comm.all_reduce(gradient, "avg")
        state += 1, -0.1 * gradient[0]
    # A rank that notices first and shrinks may abort the calls of the others.
    except (unisono.PeerLostError, unisono.AbortedError):
        comm = go_on_with(comm.shrink())

if comm.rank == 0:
    print(f"{comm.size} ranks found the slope {state[1]:.2f}")
