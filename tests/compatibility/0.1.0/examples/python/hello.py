"""unisono run -n 4 python hello.py"""

import numpy as np

import unisono

comm = unisono.connect()
values = np.full(1000, comm.rank + 1, np.float32)
comm.all_reduce(values)
if comm.rank == 0:
    print(f"sum of {comm.size} ranks: {values[0]:g}")
