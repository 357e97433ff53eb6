"""Reductions of your own."""

import array
import gc

import numpy as np
import pytest
from support import code_in, on_threads, ranks, run

import unisono

BEST = np.dtype([("value", "f4"), ("index", "i8")], align=True)
ARGMAX = unisono.Reduction("argmax", lambda a, b: np.where(b["value"] > a["value"], b, a), BEST)


@pytest.mark.parametrize("count", [3, 30_000])
def test_a_ufunc_a_struct_and_a_matrix(count):
    inputs = np.random.default_rng(0).normal(size=(3, count, 2, 2))
    logaddexp = unisono.Reduction("logaddexp", np.logaddexp, float)
    matmul = unisono.Reduction("matmul", np.matmul, (float, (2, 2)))

    def body(comm):
        own = inputs[comm.rank]
        out = np.empty_like(own)
        comm.all_reduce(own, logaddexp, out=out, async_op=True).wait()
        assert (out == np.logaddexp(np.logaddexp(inputs[0], inputs[1]), inputs[2])).all()
        block = np.empty_like(own[: count // 3])
        comm.reduce_scatter(np.split(own, 3), block, matmul)
        assert np.allclose(block, np.split(inputs[0] @ inputs[1] @ inputs[2], 3)[comm.rank])

        best = np.zeros(2 * count, BEST)[::2]
        best["value"], best["index"] = own[:, 0, 0], comm.rank
        comm.all_reduce(best, ARGMAX)
        assert (best["index"] == inputs[:, :, 0, 0].astype("f4").argmax(0)).all()

    on_threads(3, body)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_errors_name_the_rank():
    def body(comm):
        add = unisono.Reduction("add", np.add, "f4")
        with pytest.raises(unisono.InvalidArgumentError, match=r"rank 1: .* float64, but"):
            comm.all_reduce(np.ones(2, "f8" if comm.rank else "f4"), add)
        with pytest.raises(
            unisono.InvalidArgumentError, match="is f64, but the reduction is for f32"
        ):
            comm.all_reduce(array.array("d", [1]), add)
        pair = np.dtype([("a", "i4" if comm.rank else "f4")])
        with pytest.raises(unisono.MismatchError):
            comm.all_reduce(np.zeros(1, pair), unisono.Reduction("first", lambda a, _: a, pair))
        with pytest.raises(unisono.MismatchError, match="the reduction 'add'"):
            comm.all_reduce(np.ones(2, "f4"), add if comm.rank else "sum")
        fails = unisono.Reduction("add", lambda a, b: a + b + 1 // (1 - comm.rank), "f4")
        with pytest.raises(unisono.AbortedError, match=r"rank 1: .* threw: ZeroDivisionError"):
            comm.all_reduce(np.ones(2, "f4"), fails)
            comm.barrier()

    def forgets_to_return(comm):
        with pytest.raises(unisono.AbortedError, match="returned the shape"):
            comm.all_reduce(np.ones(2), unisono.Reduction("none", lambda *_: None, float))

    on_threads(2, body)
    on_threads(2, forgets_to_return)
    with pytest.raises(unisono.InvalidArgumentError, match="dtype of numbers"):
        unisono.Reduction("x", np.add, object)


def test_an_async_call_keeps_its_reduction():
    first, second = unisono.in_process(2)
    values = np.array([[7], [3]])
    done = first.all_reduce(values[0], unisono.Reduction("-", np.subtract, int), async_op=True)
    gc.collect()
    second.all_reduce(values[1], unisono.Reduction("-", np.subtract, int))
    done.wait()
    assert (values == 4).all()


def test_the_docs_example():
    assert run(*ranks(3), *code_in("docs/numerics.md")) == ""
