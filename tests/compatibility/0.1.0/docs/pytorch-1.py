import torch
import torch.distributed as dist

dist.init_process_group("unisono")
gradients = torch.ones(1000)
dist.all_reduce(gradients)
dist.destroy_process_group()
