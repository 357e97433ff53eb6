"""The Python of 0.1.0's examples and docs, on today's package."""

import sys

from support import RELEASED, ranks, released_block, run


def test_the_first_example():
    assert "sum of 3 ranks: 6" in run(
        *ranks(3), sys.executable, RELEASED / "examples/python/hello.py"
    )


def test_the_recovery_example():
    example = RELEASED / "examples/python/survive.py"
    output = run(*ranks(4, "--max-failures", 1), sys.executable, example)
    assert "going on with the old ranks [1, 2, 3]" in output
    assert "3 ranks found the slope 3.00" in output


def test_the_docs_code():
    program = released_block("python-1.py", "assert (everyones == 1).all()")
    assert run(*ranks(2), *program) == ""
