"""`unisono inspect`, on jobs that Python makes it easy to get stuck."""

import contextlib
import json
import os
import re
import signal
import subprocess
import time

import pytest
from support import free_port, python, ranks, run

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


def job_with_verdict(pid, pattern):
    for _ in range(600):
        jobs = json.loads(run("unisono", "inspect", pid, "--json"))["jobs"]
        if len(jobs) == 1 and re.fullmatch(pattern, jobs[0]["verdict"]):
            return jobs[0]
        time.sleep(0.1)
    pytest.fail(f"the verdict never came: {jobs}")


def own_group(name):
    # By name: an earlier test's group stays open in this process until its garbage is collected.
    with unisono.connect(name=name):
        groups = json.loads(run("unisono", "inspect", os.getpid(), "--json"))["groups"]
    (group,) = (each for each in groups if each["name"] == name)
    return group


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
        assert re.search(
            rf" 2 +2 +{group['ranks'][2]['pid']} +stopped +after all_reduce #117", table
        )
        assert "PAYLOAD" not in table


@pytest.mark.parametrize(
    ("code", "verdict"),
    [
        (
            "comm.recv(bytearray(1), 1 - r)",
            "deadlock: rank 0 has .* in recv for rank 1, which has .* in recv for rank 0",
        ),
        (
            "r or comm.recv(bytearray(1), 1, async_op=True, timeout=float('inf')).wait()",
            "rank 0 has waited .* in recv for rank 1, which is blocked in no call",
        ),
        (
            "sending = r and comm.send(bytearray(1 << 24), 0, async_op=True)",
            "no rank has waited long; rank 1 has had an async send pending for .*",
        ),
        (
            "s = comm.allocate(1, 'u8'); r or comm.wait_signal(s, 'eq', 1, unisono.ANY_SOURCE)",
            "rank 0 has waited .* in wait_signal for any rank",
        ),
        (
            "later = comm.barrier(async_op=True) if r else comm.recv(bytearray(1), 1)",
            "deadlock, unless a rank is busy beside its async call: .* in async barrier #1 .*",
        ),
        (
            "r and unisono.connect(unisono.CliqueId.create(), 2, 3)",
            "rank 2 has waited .* in connect for rank 0, which has not connected",
        ),
        ("r and os._exit(1)", "no rank has waited long; rank 1 has died"),
        ("r and comm.abort()", r"the communicator has failed: rank 1 called abort\(\)"),
        ("r and comm.shrink()", "rank 1 has waited .* in shrink for rank 0, .*"),
        (
            "comm = comm.shrink(); r or comm.barrier()",
            "rank 0 has .* barrier #1 for rank 1, which has made no call",
        ),
        (
            "r or unisono.connect(unisono.CliqueId.create(), 0, 3)",
            "rank 0 has .* in connect for rank 1, which has not connected, and for rank 2, .*",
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
        verdict = "ranks 0 and 1 have waited .* in connect for rank 2, which has not connected"
        second = group_with_verdict(pid, verdict)["ranks"][1]["pid"]
        os.kill(second, signal.SIGSTOP)
        assert re.search(
            rf" 1 +1 +{second} +stopped .*\n.* absent", run("unisono", "inspect", second)
        )


def test_a_job_that_has_not_connected_is_not_healthy():
    absent = f"unisono.tcp_store('127.0.0.1:{free_port()}', 'token')"
    with subprocess.Popen(
        python(f"import unisono; input(); unisono.connect({absent}, 1, 2)"), stdin=subprocess.PIPE
    ) as rank:
        try:
            time.sleep(0.6)
            assert "not connected" in run(
                "unisono", "inspect", rank.pid, "--fail-after", "0.5", status=3
            )
            rank.stdin.write(b"\n")
            rank.stdin.flush()
            job_with_verdict(rank.pid, "rank 1 has waited .* for rank 0, which has not connected")
        finally:
            rank.kill()


def test_ranks_in_pid_namespaces_of_their_own_are_one_job():
    if os.geteuid() != 0:
        pytest.skip("it needs root")
    code = "import unisono\nc = unisono.connect()\npart = c.split(0)\n[c, part][c.rank].barrier()"
    command = *ranks(2), "unshare", "--pid", "--fork", "--kill-child", *python(code)
    with subprocess.Popen(map(str, command)) as launcher:
        try:
            assert job_with_verdict(launcher.pid, "deadlock.*")["at_fault"] == [0, 1]
        finally:
            launcher.kill()


def test_foreign_json_neither_crashes_it_nor_reaches_the_terminal(tmp_path):
    file = tmp_path / "host.json"
    file.write_text('{"groups":' + "[" * 500_000 + "]" * 500_000 + "}")
    assert "nested" in run("unisono", "inspect", "--merge", file, status=2)
    group = own_group("a\x9b") | {"failure": "\x1b[2J"}
    file.write_text(json.dumps({"groups": [group]}))
    for flag in ("--all", "--json"):
        assert not set(run("unisono", "inspect", "--merge", file, flag)) & {"\x1b", "\x9b"}


def test_it_shows_only_what_it_is_asked_for():
    with unisono.connect(), subprocess.Popen(["sleep", "600"]) as other:
        assert "A group of 1" in run("unisono", "inspect", "--all", os.getpid())
        assert "A group of 1" not in run("unisono", "inspect", os.getpid())
        shown = run("unisono", "inspect", other.pid)
        other.kill()
    assert re.fullmatch(r"No communicator is open.\nProcess .* is not connected.\n", shown)
    assert "there is no process" in run("unisono", "inspect", 2**31 - 1, status=2)
    assert "not a whole number" in run("unisono", "inspect", "me", status=2)
    assert "at least 500ms" in run("unisono", "inspect", "--fail-after", "1ms", status=2)


GRID = """
tp = comm.split(r // 2, name="tp")
dp = comm.split(r % 2, name="dp")
alone = comm.split(r)
"""
CHAIN = (
    r"rank 3 holds up ranks 0 and 2: .*rank 2, which has waited .* in barrier #1 of group 'tp' "
    "for rank 3, which has made no call in it"
)


def test_it_follows_a_chain_across_groups_and_hosts(tmp_path):
    with job(4, GRID + "r in (1, 3) and time.sleep(600)\nr and tp.barrier()\ndp.barrier()") as pid:
        assert job_with_verdict(pid, CHAIN)["at_fault"] == [3]
        table = run("unisono", "inspect", pid, "--fail-after", "0.5 S", status=3)
        assert table.count("Verdict") == 1 and table.count("Group '") == 2
        assert "7 groups of this job of 4 processes have nothing to report" in table
        run("unisono", "inspect", pid, "--fail-after", "1h")
        whole = json.loads(run("unisono", "inspect", pid, "--json"))

    # As if ranks 0 and 1 were on one host, and ranks 2 and 3 on another.
    files = tmp_path / "0", tmp_path / "1"
    for host, file in enumerate(files):
        groups = [
            {**group, "ranks": here}
            for group in whole["groups"]
            if (here := [rank for rank in group["ranks"] if rank["job_rank"] // 2 == host])
        ]
        file.write_text(json.dumps({"groups": groups}))
    assert "of group 'dp' for other hosts" in run("unisono", "inspect", "--merge", files[0])
    assert re.search(CHAIN, run("unisono", "inspect", "--merge", *files, files[0]))
    files[0].write_text('{"groups": [{"size": 2}]}')
    assert "is not the output" in run("unisono", "inspect", "--merge", *files, status=2)
    assert "cannot read" in run("unisono", "inspect", "--merge", tmp_path / "none", status=2)


def test_it_finds_a_deadlock_across_groups():
    with job(4, GRID + "(tp if r in (0, 3) else dp).barrier()") as pid:
        found = job_with_verdict(pid, "deadlock: rank 0 has (.* for rank .){4}")
        assert found["at_fault"] == [0, 1, 2, 3]


def test_a_pending_async_call_hides_no_deadlock():
    code = "later = r < 2 and comm.barrier(async_op=True)\nr < 2 and comm.recv(bytearray(1), 1 - r)"
    with job(3, code + "\ntime.sleep(600)") as pid:
        assert job_with_verdict(pid, "deadlock: .*")["at_fault"] == [0, 1]


def test_a_rank_that_skips_a_new_group_is_a_deadlock():
    code = (
        "unisono.connect(unisono.CliqueId.create(), 0, 2, name='new') if r == 0 else comm.barrier()"
    )
    with job(2, code) as pid:
        assert job_with_verdict(pid, "deadlock: .* in connect of group 'new' .*")["at_fault"] == [
            0,
            1,
        ]


def test_a_group_that_has_timed_out_is_stuck():
    code = (
        "try: r or comm.barrier(timeout=0.01)\nexcept unisono.TimeoutError: pass\ntime.sleep(600)"
    )
    with job(2, code) as pid:
        assert job_with_verdict(pid, "the communicator has failed: .*")["at_fault"] == [1]
        run(
            "unisono",
            "inspect",
            pid,
            "--watch",
            "--interval",
            "1ms",
            "--fail-after",
            "1h",
            status=3,
        )


@pytest.mark.parametrize(
    ("totals", "verdict"),
    [
        ([(17, 5, 0.1), (17, 4, 0.25), (17, 4, 0.25)], "no rank has waited long"),
        ([(170, 150, 0.1), (170, 10, 0.25), (170, 10, 0.25)], "rank 0 was last in 88% of calls, "),
        ([(170, 50, 0.01), (170, 60, 0.3), (170, 60, 0.3)], "rank 0 hardly waited"),
        ([(170, 170, 0.0), (170, 0, 0.05), (170, 0, 0.05)], "no rank has waited long"),
        ([(3, 3, 0.0), (3, 0, 0.9), (3, 0, 0.9)], "no rank has waited long"),
    ],
)
def test_a_straggler_needs_more_than_chance(totals, verdict, tmp_path):
    group = own_group("model") | {"name": ""}
    model = group["ranks"][0]
    keys = "calls", "last_arrivals", "waited_seconds", "elapsed_seconds"
    group["size"], group["ranks"] = 3, []
    for rank, own in enumerate(totals):
        figures = model["totals"] | dict(zip(keys, (*own, 1), strict=True))
        group["ranks"].append(model | {"rank": rank, "job_rank": rank, "totals": figures})
    (tmp_path / "host").write_text(json.dumps({"groups": [group]}))
    assert f"Verdict: {verdict}" in run("unisono", "inspect", "--merge", tmp_path / "host")


def test_a_standing_receive_is_no_wait():
    code = "standing = comm.recv(bytearray(1), 1 - r, async_op=True, timeout=float('inf'))\n"
    with job(2, code + "r or comm.barrier()\ntime.sleep(600)") as pid:
        job_with_verdict(
            pid, "rank 0 has waited [^0]* s in barrier #1 for rank 1, which has made no call"
        )


def test_it_finds_a_straggler_that_makes_others_late_too():
    code = "while True:\n  time.sleep(0.06 if r == 3 else 0.02); tp.barrier(); dp.barrier()"
    verdict = (
        r"rank 3 was last in \d+% of calls of group '..', and the others waited \d+% of the time"
    )
    with job(4, GRID + code) as pid:
        assert job_with_verdict(pid, verdict)["at_fault"] == [3]
        command = "unisono", "inspect", str(pid), "--watch", "--interval", "1.5s", "--json"
        with subprocess.Popen(command, stdout=subprocess.PIPE) as watcher:
            first, second = (json.loads(watcher.stdout.readline()) for _ in range(2))
            watcher.kill()
        assert re.fullmatch(verdict, second["jobs"][0]["verdict"])
        before, after = (
            next(group for group in each["groups"] if group["name"] == "tp")["ranks"][0]
            for each in (first, second)
        )
        assert after["totals"]["calls"] >= after["sequence"] - before["sequence"] > 0
        assert after["totals"]["calls"] < after["sequence"]


def test_programs_read_names_and_totals():
    (comm,) = unisono.in_process(1, name="job", job_ranks=[5])
    part = comm.split(2)
    assert (part.name, part.split(0).name, part.job_rank) == (
        "job/split 2",
        "job/split 2/split 0",
        5,
    )
    before = comm.statistics()
    comm.all_reduce(bytearray(12))
    after = comm.statistics()
    assert (after.calls - before.calls, after.bytes, after.transfers) == (1, 12, 0)
    assert after.elapsed > before.elapsed
