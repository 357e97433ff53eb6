import numpy as np
import unisono

comm = unisono.connect(timeout=60)
gradients = np.ones(1000, np.float32)
comm.all_reduce(gradients, "avg")

everyones = np.empty((comm.size, 1000), np.float32)
done = comm.all_gather(gradients, everyones, async_op=True)
done.wait()
