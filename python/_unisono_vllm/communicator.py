"""vLLM's device communicator, on a process group of Unisono's."""

from typing import Any

import torch
import torch.distributed as dist
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator

from unisono import _hooks, _torch
from unisono.torch import _backend_of

_hooks.require(CpuCommunicator, "_all_group_ranks_share_shm_group_name", used_in=CpuCommunicator)


class UnisonoCommunicator(CpuCommunicator):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.supports_tensor_dict = True
        self._sum_of = _torch.native().summer(_backend_of(self.device_group))

    def _all_group_ranks_share_shm_group_name(self) -> bool:
        """Keeps vLLM from setting up its own shared memory, which bypasses the process group."""
        return False

    def all_reduce(self, input_: torch.Tensor) -> torch.Tensor:
        # vLLM declares its custom op as one that leaves its input alone.
        return self._sum_of(input_)

    def all_gatherv(
        self,
        input_: torch.Tensor | list[torch.Tensor],
        dim: int = 0,
        sizes: list[int] | None = None,
    ) -> torch.Tensor | list[torch.Tensor]:
        if isinstance(input_, list):
            return [self.all_gatherv(each, dim, sizes) for each in input_]
        own = input_.movedim(dim, 0)
        sizes = sizes or [len(own)] * self.world_size
        output = own.new_empty(sum(sizes), *own.shape[1:])
        dist.all_gather(list(output.split(sizes)), own, group=self.device_group)
        return output.movedim(0, dim)

    def reduce_scatterv(
        self, input_: torch.Tensor, dim: int = -1, sizes: list[int] | None = None
    ) -> torch.Tensor:
        whole = input_.movedim(dim, 0)
        blocks = list(whole.split(sizes or [len(whole) // self.world_size] * self.world_size))
        output = whole.new_empty(blocks[self.rank_in_group].shape)
        dist.reduce_scatter(output, blocks, group=self.device_group)
        return output.movedim(0, dim).contiguous()

    def send_tensor_dict(self, tensor_dict: dict[str, torch.Tensor], dst: int) -> None:
        layout = {name: (each.shape, each.dtype) for name, each in tensor_dict.items()}
        dist.send_object_list([layout], self.ranks[dst], self.device_group)
        for tensor in tensor_dict.values():
            self.send(tensor, dst)

    def recv_tensor_dict(self, src: int) -> dict[str, torch.Tensor]:
        layouts: list[Any] = [None]
        dist.recv_object_list(layouts, self.ranks[src], self.device_group)
        return {name: self.recv(shape, dtype, src) for name, (shape, dtype) in layouts[0].items()}
