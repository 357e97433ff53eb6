"""Decodes with vLLM on 2 ranks, and prints the tokens and the speed as one line of JSON.

python bench/vllm_decode.py unisono|gloo|vllm [--compiled] [--pipeline]

`vllm` is vLLM's own shared-memory all-reduce, which needs AVX-512. `gloo` turns that off.
"""

import argparse
import json
import os
import statistics
import time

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
    uses_group = group.device_communicator.dist_module is dist
    return dist.get_backend(group.device_group) if uses_group else "vllm"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("collectives", choices=["unisono", "gloo", "vllm"])
    parser.add_argument("--compiled", action="store_true")
    parser.add_argument("--pipeline", action="store_true", help="split by layers, not by tensors")
    chosen = parser.parse_args()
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
    tokens, speeds = [], []
    for subject in ("sea", "moon", "king", "train", "winter", "garden"):
        start = time.perf_counter()
        (reply,) = model.generate(f"The story of the {subject} begins", greedy, use_tqdm=False)
        speeds.append(TOKENS / (time.perf_counter() - start))
        tokens.append(list(reply.outputs[0].token_ids))
    result = {
        "collectives": model.collective_rpc(describe)[0],
        "tokens_a_second": round(statistics.median(speeds[1:]), 1),
        "tokens": tokens,
    }
    print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
