import functools
import json
import os
import re
import signal
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import pytest
from support import ROOT, free_port, nccl_job, python, ranks, run

QUIET_VLLM = {
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
}
QUIET = os.environ | QUIET_VLLM


@functools.cache
def decode(collectives, *flags):
    output = run(sys.executable, ROOT / "bench/vllm_decode.py", collectives, *flags)
    result = json.loads(re.search(r'{"collectives.*', output)[0])
    assert result["collectives"] == collectives
    return result["tokens"]


@pytest.mark.parametrize("flags", [(), ("--compiled",)])
def test_tokens_equal_gloos(flags):
    assert decode("unisono", *flags) == decode("gloo", *flags)


def test_a_pipeline_gives_the_same_tokens():
    # In eager mode, vLLM's own model runner fails in a pipeline, whatever the backend.
    assert decode("unisono", "--compiled", "--pipeline") == decode("gloo", "--compiled")


def test_its_gloo_groups_can_be_ours():
    command = sys.executable, ROOT / "bench/vllm_decode.py", "gloo"
    output = run(*command, env=os.environ | {"UNISONO_GLOO": "1"})
    assert "Unisono runs Gloo's" in output
    assert json.loads(re.search(r'{"collectives.*', output)[0])["tokens"] == decode("gloo")

    program = python(f"""
        import os, torch, torch.distributed as dist, unisono.torch
        from vllm.distributed import utils
        rank = int(os.environ["RANK"])
        group = utils.stateless_init_torch_distributed_process_group(
            "127.0.0.1", {free_port()}, rank, 2, "gloo")
        dist.all_reduce(values := torch.ones(1), group=group)
        assert values == 2 and unisono.torch.communicator(group).statistics().calls == 1
        utils.stateless_destroy_torch_distributed_process_group(group)
        """)
    run(*ranks(2), *program, env=QUIET | {"UNISONO_GLOO": "1", "GLOO_SOCKET_IFNAME": "lo"})


def test_only_the_variable_turns_it_on():
    program = python("""
        import sys
        from vllm.platforms import current_platform
        from vllm.plugins import load_general_plugins
        load_general_plugins()
        print("uses", current_platform.dist_backend, "unisono" in sys.modules)
        """)
    assert "uses gloo False" in run(*program, env=QUIET)
    assert "uses unisono" in run(*program, env=QUIET | {"UNISONO_VLLM": " True"})
    assert "must be 1 or 0" in run(*program, env=QUIET | {"UNISONO_VLLM": "2"}, status=1)
    forced = {"UNISONO_VLLM": "1", "VLLM_TARGET_DEVICE": "cpu"}
    assert "Unset VLLM_TARGET_DEVICE" in run(*program, env=QUIET | forced, status=1)


def test_the_uneven_calls_of_expert_parallelism():
    program = python("""
        import torch, torch.distributed as dist
        from _unisono_vllm.communicator import UnisonoCommunicator
        dist.init_process_group("unisono")
        rank, sizes, world = dist.get_rank(), [2, 0, 3], dist.group.WORLD
        comm = UnisonoCommunicator(world, device_group=world, unique_name="dp:0")
        whole = torch.arange(20.0).reshape(5, 4)
        own = whole.split(sizes)[rank]
        floats, integers = comm.all_gatherv([own, own.int()], sizes=sizes)
        assert floats.equal(whole) and integers.equal(whole.int())
        assert comm.all_gatherv(whole).equal(whole.repeat(3, 1))
        assert comm.reduce_scatterv(whole * rank, 0, sizes).equal(3 * own)
        assert comm.reduce_scatterv(whole.T * rank, sizes=sizes).equal(3 * own.T)
        assert comm.reduce_scatterv(whole.repeat(3, 1), 0).equal(3 * whole)
        print("right")
        """)
    assert run(*ranks(3), *program, env=QUIET).count("right") == 3


def test_its_own_nccl_communicator_runs_under_the_layer():
    assert nccl_job(3, "pynccl", **QUIET_VLLM).count("is right") == 3


def wait_for(condition, log):
    for _ in range(3000):
        if found := condition():
            return found
        time.sleep(0.1)
    pytest.fail(log.read_text())


def test_a_killed_worker_ends_the_request_and_is_named(tmp_path):
    log, port = tmp_path / "log", free_port()
    command = [
        *("vllm", "serve", "distilbert/distilgpt2", "--tensor-parallel-size=2", "--enforce-eager"),
        *("--host=127.0.0.1", f"--port={port}", "--kv-cache-memory-bytes=268435456"),
    ]
    request = urllib.request.Request(
        f"http://127.0.0.1:{port}/v1/completions",
        json.dumps({"prompt": "A", "max_tokens": 900, "ignore_eos": True, "stream": True}).encode(),
        {"Content-Type": "application/json"},
    )
    # The command looks up its version under vLLM's own name, which the rebuild does not have.
    (metadata := tmp_path / "vllm-0.32.0+cpu.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: vllm\nVersion: 0.32.0+cpu\n")
    with log.open("w") as file:
        environment = QUIET | {"UNISONO_VLLM": "1", "PYTHONPATH": str(tmp_path)}
        server = subprocess.Popen(command, stdout=file, stderr=file, env=environment)
    try:
        wait_for(lambda: "startup complete" in log.read_text() or server.poll() is not None, log)
        assert server.poll() is None, log.read_text()
        worker = int(re.search(r"pid=(\d+).* world_size=2 rank=1 ", log.read_text())[1])
        assert "unisono" in Path(f"/proc/{worker}/maps").read_text()
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(request, timeout=60) as reply:
            assert b"choices" in reply.readline()
            os.kill(worker, signal.SIGKILL)
            assert b'"error"' in reply.read()
        server.wait(60)
        assert re.search(r"Unisono peer_lost error: .*rank 1 died", log.read_text()), (
            log.read_text()
        )
    finally:
        server.terminate()
        server.wait(60)
