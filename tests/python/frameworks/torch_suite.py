"""Runs PyTorch's `distributed_test` suite with UNISONO_GLOO and without, and compares them."""

import argparse
import collections
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import unittest

# These expect the words of Gloo's messages, or its threads in DDP's log.
TIED_TO_GLOO = {
    "test_monitored_barrier_gloo",
    "test_monitored_barrier_gloo_subgroup",
    "test_monitored_barrier_gloo_rank_0_timeout",
    "test_ddp_logging_data_cpu",
}

if BACKEND := os.environ.get("SUITE_BACKEND"):
    from torch.testing._internal.distributed import distributed_test

    class Suite(distributed_test.TestDistBackend, distributed_test.DistributedTest._DistTestBase):
        def setUp(self):
            super().setUp()
            self._start_processes(multiprocessing.get_context("fork").Process)


def run_here(arguments):
    names = unittest.TestLoader().getTestCaseNames(Suite)[:: arguments.every]
    outcomes = {}
    for name in (name for name in names if arguments.match in name):
        result = unittest.TestResult()
        unittest.TestSuite([Suite(name)]).run(result)
        outcomes[name] = (
            "skipped" if result.skipped else "passed" if result.wasSuccessful() else "failed"
        )
        for _, trace in result.errors + result.failures:
            print(f"{name} on {BACKEND}:\n{trace}", file=sys.stderr)
    with open(arguments.report, "w") as file:
        json.dump(outcomes, file)


def run_on(backend, ranks):
    """PyTorch reads UNISONO_GLOO on import, so each needs a process of its own."""
    with tempfile.TemporaryDirectory() as folder:
        settings = {"SUITE_BACKEND": backend, "WORLD_SIZE": str(ranks), "TEMP_DIR": folder}
        settings |= {"BACKEND": "gloo", "UNISONO_GLOO": str(backend == "unisono")}
        environment = {**os.environ, **settings, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
        command = [sys.executable, __file__, *sys.argv[1:], f"--report={folder}/report"]
        subprocess.run(command, env=environment, check=True)
        with open(f"{folder}/report") as file:
            outcomes = json.load(file)
    print(f"{backend}: {dict(collections.Counter(outcomes.values()))}", flush=True)
    return outcomes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--every", type=int, default=1, metavar="N", help="only every Nth test")
    parser.add_argument("--match", default="", help="only tests with this in their name")
    parser.add_argument("--report", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.report:
        return run_here(arguments)

    ours, theirs = (run_on(backend, arguments.ranks) for backend in ("unisono", "gloo"))
    passing = [name for name, outcome in theirs.items() if outcome == "passed"]
    missed = {name for name in passing if ours[name] != "passed"}
    failing = missed - TIED_TO_GLOO
    print(f"{len(missed) - len(failing)} are tied to Gloo's wording")
    print(f"{len(failing)} others pass on Gloo only: {' '.join(sorted(failing))}")
    return 1 if failing or not passing else 0


if __name__ == "__main__":
    sys.exit(main())
