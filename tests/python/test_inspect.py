"""`unisono inspect`, on jobs that Python makes it easy to get stuck."""

import contextlib
import json
import os
import re
import signal
import subprocess
import time

import pytest
from support import python, ranks, run

import unisono


@contextlib.contextmanager
def job(size, code):
    program = (
        f"import os, time, unisono\ncomm = unisono.connect(timeout=600)\nr = comm.rank\n{code}"
    )
    with subprocess.Popen(
        map(str, (*ranks(size, "--max-failures", 1), *python(program)))
    ) as launcher:
        try:
            yield launcher.pid
        finally:
            launcher.kill()


def group_with_verdict(pid, pattern):
    for _ in range(600):
        groups = json.loads(run("unisono", "inspect", pid, "--json"))["groups"]
        for group in groups:
            if re.fullmatch(pattern, group["verdict"]):
                return group
        time.sleep(0.1)
    pytest.fail(f"the verdict never came: {groups}")


def test_it_names_the_rank_that_the_others_wait_for_even_if_all_are_stopped():
    code = """
for call in range(1, 119):
    if (r, call) == (2, 118):
        time.sleep(600)
    comm.all_reduce(b"PAYLOAD!", "max", out=bytearray(8))
"""
    verdict = r"ranks 0, 1 and 3 have waited \d+ s in all_reduce #118 "
    verdict += "for rank 2, whose last call was #117"
    with job(4, code) as pid:
        group = group_with_verdict(pid, verdict)
        assert [(rank["rank"], rank["state"], rank["sequence"]) for rank in group["ranks"]] == [
            (0, "in call", 118),
            (1, "in call", 118),
            (2, "outside", 117),
            (3, "in call", 118),
        ]
        assert group["ranks"][0]["waited_seconds"] > 0.5
        for rank in group["ranks"]:
            with open(f"/proc/{rank['pid']}/environ") as variables:
                assert f"UNISONO_RANK={rank['rank']}" in variables.read().split("\0")
            os.kill(rank["pid"], signal.SIGSTOP)
        group_with_verdict(pid, verdict + " and whose process is stopped")
        table = run("unisono", "inspect")
        assert re.search(rf" 2 +{group['ranks'][2]['pid']} +stopped +after all_reduce #117", table)
        assert "PAYLOAD" not in table


@pytest.mark.parametrize(
    ("code", "verdict"),
    [
        (
            "comm.recv(bytearray(1), 1 - r)",
            r"rank 0 has waited .* with rank 1; rank 1 has waited .* with rank 0",
        ),
        ("r and os._exit(1)", "no rank has waited long; rank 1 has died"),
        ("r and comm.abort()", r"the communicator has failed: rank 1 called abort\(\)"),
        ("r and comm.shrink()", "rank 1 is in shrink, waiting for rank 0"),
        (
            "comm = comm.shrink(); r or comm.barrier()",
            "rank 0 has .* barrier #1 for rank 1, which has made no call",
        ),
        (
            "r or unisono.connect(unisono.CliqueId.create(), 0, 3)",
            "rank 0 is in connect, waiting for ranks 1 and 2",
        ),
        (
            "r or (pair := unisono.in_process(2))[1].barrier()",
            "rank 1 has .* barrier #1 for rank 0, which has made no call",
        ),
    ],
)
def test_it_explains_other_ways_to_be_stuck(code, verdict):
    with job(2, f"{code}\ntime.sleep(600)") as pid:
        assert group_with_verdict(pid, verdict)["size"] >= 2


def test_it_finds_a_stuck_connect_by_the_pid_of_any_rank(tmp_path):
    code = f"store = unisono.file_store({str(tmp_path)!r}); unisono.connect(store, r, 3)"
    with job(2, code) as pid:
        verdict = "ranks 0 and 1 are in connect, waiting for rank 2"
        second = group_with_verdict(pid, verdict)["ranks"][1]["pid"]
        os.kill(second, signal.SIGSTOP)
        assert re.search(rf" 1 +{second} +stopped .*\n.* absent", run("unisono", "inspect", second))


def test_it_shows_only_what_it_is_asked_for():
    with unisono.connect(), subprocess.Popen(["sleep", "600"]) as other:
        assert "A group of 1" in run("unisono", "inspect", os.getpid())
        assert run("unisono", "inspect", other.pid) == "No communicator is open.\n"
        other.kill()
    assert "there is no process" in run("unisono", "inspect", 2**31 - 1, status=2)
    assert "not a whole number" in run("unisono", "inspect", "me", status=2)
