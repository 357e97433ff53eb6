"""One replica of a torchft job. Any replica may be killed, and started again.

torchft_lighthouse --min_replicas 1 --bind 127.0.0.1:29510 &
TORCHFT_LIGHTHOUSE=http://127.0.0.1:29510 python replicas.py NAME [STEPS]
"""

import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist
import torchft
from torchft.checkpointing.pg_transport import PGTransport
from torchft.process_group import ProcessGroupWrapper

import unisono.torch

TIMEOUT = timedelta(seconds=60)


class UnisonoGroup(ProcessGroupWrapper):
    def _create_pg(self, store: dist.Store, rank: int, world_size: int) -> dist.ProcessGroup:
        return unisono.torch.process_group(store, rank, world_size, self._timeout)

    def getBackendName(self) -> str:
        return "torchft-unisono"


model, group = torch.nn.Linear(8, 1), UnisonoGroup(TIMEOUT)
own_store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
manager = torchft.Manager(
    group,
    model.load_state_dict,
    model.state_dict,
    min_replica_size=1,
    use_async_quorum=False,
    rank=0,
    world_size=1,
    store_addr="127.0.0.1",
    store_port=own_store.port,
    hostname="127.0.0.1",
    replica_id=sys.argv[1],
    checkpoint_transport=PGTransport(group, TIMEOUT, torch.device("cpu")),
)
optimizer = torchft.Optimizer(manager, torch.optim.SGD(model.parameters(), lr=0.01))

while manager.current_step() < (int(sys.argv[2]) if len(sys.argv) > 2 else 10_000):
    optimizer.zero_grad()
    inputs = torch.randn(16, 8)
    (model(inputs) - inputs.sum(1, keepdim=True)).square().mean().backward()
    for work in [manager.allreduce(weight.grad) for weight in model.parameters()]:
        work.wait()
    optimizer.step()
    step, replicas = manager.current_step(), manager.num_participants()
    print(f"step {step}: {replicas} replicas, weights {model.weight.sum().item()!r}", flush=True)
    time.sleep(0.05)
manager.shutdown()
