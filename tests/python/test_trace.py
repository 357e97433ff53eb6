"""UNISONO_TRACE, and `unisono trace`."""

import json
import os
import stat
import struct

from support import python, ranks, run


def timeline(folder):
    """The summary, and each rank's calls."""
    summary = run("unisono", "trace", folder, "-o", folder / "out.json")
    events = json.loads((folder / "out.json").read_text())["traceEvents"]
    names = {e["pid"]: e["args"]["name"] for e in events if e["name"] == "process_name"}
    lanes = {e["tid"]: e["args"]["name"] for e in events if e["name"] == "thread_name"}
    calls = {int(name.split()[1]): [] for name in names.values()}
    for event in events:
        if event["ph"] == "X":
            calls[int(names[event["pid"]].split()[1])].append(event | {"lane": lanes[event["tid"]]})
    return summary, calls


def traced(folder, size, code, *flags, status=0):
    program = python("import os, signal, unisono\nc = unisono.connect(name='job')\n" + code)
    environment = os.environ | {"UNISONO_TRACE": str(folder)}
    return run(*ranks(size, *flags), *program, env=environment, status=status)


def test_it_has_each_call_even_after_a_kill(tmp_path):
    code = """
c.all_reduce(b"PAYLOAD!", "max", out=bytearray(8), label='</x> "é"\\n')
pair = c.split(0, -c.rank, name="reversed")
pair.all_gather(bytearray(5000), bytearray(10000), async_op=True).wait()
if c.rank == 0:
    c.send(b"ab", 1)
    c.recv(bytearray(1), 1)
    try:
        c.barrier()
    except unisono.PeerLostError:
        pass
else:
    c.recv(bytearray(2), 0)
    pending = [c.recv(bytearray(1), 0, tag, async_op=True) for tag in (1, 2)]
    c.send(b"a", 0)
    os.kill(os.getpid(), signal.SIGKILL)
"""
    folder = tmp_path / "new" / "folder"
    traced(folder, 2, code, "--max-failures", 1)
    for file in folder.iterdir():
        assert stat.S_IMODE(file.stat().st_mode) == 0o600 and b"PAYLOAD" not in file.read_bytes()
    summary, calls = timeline(folder)
    assert "Processes: 2. Calls: 11." in summary
    reduce, gather, send, _, barrier = calls[0]
    label = '</x> "é"\n'
    assert reduce["name"] == f"all_reduce: {label}" and reduce["lane"] == "job"
    assert reduce["args"] == {"bytes": 8, "sequence": 1, "label": label, "algorithm": "inline"}
    assert (gather["lane"], gather["args"]["bytes"]) == ("reversed", 10000)
    assert (send["lane"], send["args"]) == ("job: transfers", {"bytes": 2, "peer": 1})
    assert barrier["args"]["failed"]
    # No rank leaves a collective before the other has arrived.
    assert calls[1][0]["ts"] <= reduce["ts"] + reduce["dur"] <= gather["ts"]
    first, second = calls[1][3:5]
    assert first["args"]["unfinished"] and first["tid"] != second["tid"] and first["dur"] >= 1000
    assert stat.S_IMODE((folder / "out.json").stat().st_mode) == 0o600


def test_it_keeps_the_latest_calls_in_bounded_space(tmp_path):
    traced(tmp_path, 1, "for _ in range(40_000): c.barrier()")
    (file,) = tmp_path.iterdir()
    assert file.stat().st_size == 64 + (8 << 20)
    summary, calls = timeline(tmp_path)
    assert "overwritten: 7232" in summary
    assert [call["args"]["sequence"] for call in calls[0]] == list(range(7233, 40_001))


def file_of_version(version):
    header = struct.pack("<8sIiQ40s", b"UNITRACE", version, 77, 1, b"host")
    record = 1, 5000, 7500, 4096, 9, 123, 3, -1, 0, 3, b"all_reduce", b"tp", b"loss"
    return header + struct.pack("<QqqQQQiiII16s48s128s", *record)


def test_a_file_of_version_1_opens(tmp_path):
    (tmp_path / "77.unisono-trace").write_bytes(file_of_version(1))
    (call,) = timeline(tmp_path)[1][3]
    assert (call["name"], call["lane"], call["dur"]) == ("all_reduce: loss", "tp", 2.5)
    assert call["args"] == {"bytes": 4096, "sequence": 9, "label": "loss", "algorithm": "two-shot"}


def test_bad_input_is_named_and_overwrites_nothing(tmp_path):
    output, file = tmp_path / "out.json", tmp_path / "1.unisono-trace"
    output.write_text("kept")
    assert "no trace files" in run("unisono", "trace", tmp_path, "-o", output, status=2)
    for content, message in [
        (file_of_version(2), "needs a newer Unisono"),
        (file_of_version(1)[:100], "cut short"),
        (b"something else", "not a trace file"),
    ]:
        file.write_bytes(content)
        assert message in run("unisono", "trace", tmp_path, "-o", output, status=2)
    assert output.read_text() == "kept"
    assert "UNISONO_TRACE: cannot write" in traced(output / "below", 2, "", status=1)
