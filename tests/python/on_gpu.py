"""An all-reduce of device memory, through whichever libcuda.so.1 is found."""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_size_t, c_void_p

import numpy as np

import unisono

cuda = ctypes.CDLL("libcuda.so.1")
COUNT = 1000


def call(name, *arguments):
    assert getattr(cuda, name)(*arguments) == 0, name


class DeviceArray:
    """NumPy makes the capsule, and never reads the memory."""

    def __init__(self):
        self.pointer = c_void_p()
        call("cuMemAlloc_v2", byref(self.pointer), c_size_t(4 * COUNT))
        self.streams = []

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, stream, max_version):
        self.streams.append(stream)
        memory = (ctypes.c_float * COUNT).from_address(self.pointer.value)
        return np.ctypeslib.as_array(memory).__dlpack__(max_version=max_version)


def rank(comm):
    context, stream = c_void_p(), c_void_p()
    call("cuDevicePrimaryCtxRetain", byref(context), comm.rank)
    call("cuCtxPushCurrent_v2", context)
    call("cuStreamCreate", byref(stream), 1)
    array, host = DeviceArray(), np.full(COUNT, comm.rank + 1, np.float32)
    address, size = c_void_p(host.ctypes.data), c_size_t(host.nbytes)
    call("cuMemcpyAsync", array.pointer, address, size, stream)
    comm.barrier()
    comm.all_reduce(array, stream=stream.value).wait()
    call("cuMemcpyAsync", address, array.pointer, size, stream)
    call("cuStreamSynchronize", stream)
    return bool((host == 3).all()) and array.streams == [stream.value]


with ThreadPoolExecutor(2) as pool:
    assert all(pool.map(rank, unisono.in_process(2, backend="cuda", timeout=60)))
print("right")
