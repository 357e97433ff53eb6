"""The PyTorch and JAX of 0.1.0's examples and docs, on today's package."""

import sys

import pytest
from support import RELEASED, ranks, released_block, run

pytestmark = pytest.mark.long


def test_the_pytorch_docs_code():
    run(*ranks(2), *released_block("pytorch-1.py", "assert (gradients == 2).all()"))


def test_the_jax_docs_code():
    assert run(*released_block("jax-1.py")).endswith("[]\n")


def test_the_ddp_example():
    example = RELEASED / "examples/python/ddp.py"
    output = run(*ranks(2), sys.executable, example, "unisono", "gloo", "--rounds=1")
    assert "differ by at most 0\n" in output


def test_the_decoding_example():
    example = RELEASED / "examples/python/decode.py"
    output = run(*ranks(2), sys.executable, example, "unisono", "gloo", "--rounds=1", "--tokens=8")
    assert "all give the unsharded model's text" in output
