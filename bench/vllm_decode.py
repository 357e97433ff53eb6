"""Decodes with vLLM on 2 ranks, and prints the tokens and the speed as one line of JSON.

python bench/vllm_decode.py unisono|gloo|vllm [--compiled] [--pipeline]
python bench/vllm_decode.py unisono --race

`vllm` is vLLM's own shared-memory all-reduce, which needs AVX-512. `gloo` turns that off.
With `--race`, Unisono's job gives the other two their turns, and there is a line for each.
"""

import argparse
import collections
import json
import os
import statistics
import time
from typing import Any

ENVIRONMENT = {
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "|".join(map(str, sorted(os.sched_getaffinity(0))[:2])),
}
TOKENS = 64

# vLLM's workers import this file again.
if os.environ.get("RACE_WITH") == "gloo":
    from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator

    CpuCommunicator._all_group_ranks_share_shm_group_name = lambda _: False


def describe(_worker: object) -> str:
    import torch.distributed as dist
    from vllm.distributed import get_pp_group, get_tp_group

    group = max(get_tp_group(), get_pp_group(), key=lambda each: each.world_size)
    own = group.device_communicator
    return dist.get_backend(own.device_group) if own.dist_module is dist else "vllm"


def take_turn(worker: Any, turn: int) -> None:
    """Gives the tensor-parallel group the next communicator, called as its own platform would."""
    from vllm.distributed import get_tp_group
    from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator

    group = get_tp_group()
    if turn == 0:
        worker.turns = [(group.device_communicator, group.use_custom_op_call)]
        for name in "gloo", "tp:own":  # only the second kind of name gets shared memory
            peer = CpuCommunicator(group.cpu_group, group.device, group.cpu_group, name)
            worker.turns.append((peer, False))
    group.device_communicator, group.use_custom_op_call = worker.turns[turn % 3]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("collectives", choices=["unisono", "gloo", "vllm"])
    parser.add_argument("--compiled", action="store_true")
    parser.add_argument("--pipeline", action="store_true", help="split by layers, not by tensors")
    parser.add_argument("--race", action="store_true", help="eager, and split by tensors")
    chosen = parser.parse_args()
    if chosen.race and (chosen.compiled or chosen.pipeline or chosen.collectives != "unisono"):
        parser.error("--race takes unisono, and no other option")
    os.environ.update(
        ENVIRONMENT,
        RACE_WITH=chosen.collectives,
        UNISONO_VLLM=str(int(chosen.collectives == "unisono")),
        VLLM_WORKER_MULTIPROC_METHOD="spawn",
        VLLM_ALLOW_INSECURE_SERIALIZATION="1",  # to send `describe` to the workers
    )
    from vllm import LLM, SamplingParams

    model = LLM(
        "distilbert/distilgpt2",
        dtype="float32",
        enforce_eager=not chosen.compiled,
        distributed_executor_backend="mp",
        kv_cache_memory_bytes=256 << 20,
        max_model_len=256,
        **{"pipeline_parallel_size" if chosen.pipeline else "tensor_parallel_size": 2},
    )
    greedy = SamplingParams(temperature=0, max_tokens=TOKENS, ignore_eos=True)
    tokens: dict[str, dict[str, list[int]]] = collections.defaultdict(dict)
    speeds: dict[str, list[float]] = collections.defaultdict(list)
    subjects = ["sea", "moon", "king", "train", "winter", "garden"]
    if chosen.race:
        subjects = [subject for subject in subjects * 4 for _ in range(3)]
    for turn, subject in enumerate(subjects):
        if chosen.race:
            model.collective_rpc(take_turn, args=(turn,))
        name = model.collective_rpc(describe)[0]
        start = time.perf_counter()
        (reply,) = model.generate(f"The story of the {subject} begins", greedy, use_tqdm=False)
        speeds[name].append(TOKENS / (time.perf_counter() - start))
        tokens[name][subject] = list(reply.outputs[0].token_ids)
    for name, samples in speeds.items():
        speed = round(statistics.median(samples[1:]), 1)
        result = {"collectives": name, "tokens_a_second": speed, "tokens": tokens[name]}
        print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
