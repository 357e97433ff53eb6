"""PyTorch's CUDA build under `unisono nccl`, on the simulator, with the PTX that ships."""

import json
import os

import pytest
from support import nccl_job, run

EVERYTHING = "reductions", "copies", "async_calls", "coalescing", "sends", "subgroups"


@pytest.mark.parametrize("size", [2, 4])
def test_nccl_calls_give_the_cpus_bits(size, tmp_path):
    output = nccl_job(size, *EVERYTHING, UNISONO_TRACE=str(tmp_path))
    assert output.count("is right") == size and "unisono nccl:" not in output
    run("unisono", "trace", tmp_path, "-o", tmp_path / "merged.json")
    events = json.loads((tmp_path / "merged.json").read_text())["traceEvents"]
    assert {"all_reduce", "reduce_scatter", "all_to_all"} <= {event["name"] for event in events}


def test_nccl_keeps_its_own_bits_with_vendor():
    assert "in same" in nccl_job(4, "async_calls", flags=["--vendor"], status=1)


def test_nccl_settings_work_as_people_type_them():
    show = "sh", "-c", "echo $UNISONO_NCCL_VENDOR_ABOVE"
    typed = os.environ | {"UNISONO_NCCL_VENDOR_ABOVE": " 4M"}
    assert run("unisono", "nccl", "--vendor=0", *show, env=typed) == "4194304\n"
    assert "positive" in run("unisono", "nccl", "--timeout", "0", *show, status=2)


def test_nccl_jobs_may_use_our_python_api_too():
    assert nccl_job(3, "python_api").count("is right") == 3


@pytest.mark.parametrize(
    ("scenario", "code", "message"),
    [
        ("mismatch", "ncclInvalidUsage", "rank 1 passed 7 elements"),
        ("death", "ncclRemoteError", "rank 1 died"),
        ("late_rank", "ncclRemoteError", "rank 1"),
    ],
)
def test_nccl_faults_name_the_rank(scenario, code, message):
    timeout = "3s" if scenario == "late_rank" else "60s"
    output = nccl_job(3, scenario, flags=["--timeout", timeout], status=1)
    assert code in output and "spoilt" not in output, output
    for source in "unisono nccl: ", "Unisono: ":
        assert any(source in line and message in line for line in output.splitlines()), output
