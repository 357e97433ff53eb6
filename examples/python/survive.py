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


has_changed, has_failed = is_replacement, False

while state[0] < STEPS:
    if doomed and state[0] == 20:
        os.kill(os.getpid(), signal.SIGKILL)
    if has_failed:
        comm, has_changed, has_failed = comm.shrink(), True, False
    try:
        # Some ranks may have finished the step that failed on others, and a newcomer has no state
        # at all. So all take that of rank 0.
        if has_changed:
            comm.broadcast(state, 0)
            has_changed = False
            if comm.rank == 0:
                print(f"step {state[0]:g}: going on with {comm.size} ranks")
        # These steps are far quicker than Python starts, so the last one waits for the replacement.
        is_last = state[0] == STEPS - 1
        if comm.size < full_size and (grown := comm.grow(at_least=int(is_last))):
            comm, has_changed = grown, True
            continue
        gradient = np.array([np.mean((state[1] * inputs - targets) * inputs)])
        comm.all_reduce(gradient, "avg")
        state += 1, -0.1 * gradient[0]
    # A rank that notices first and shrinks may abort the calls of the others.
    except (unisono.PeerLostError, unisono.AbortedError):
        has_failed = True

if comm.rank == 0:
    print(f"{comm.size} ranks found the slope {state[1]:.2f}")
