"""Tensor-parallel greedy decoding of GPT-2, on each backend named in turn. It needs `transformers`.

torchrun --nproc-per-node 2 decode.py unisono gloo

Each rank holds some of the heads, of the hidden units and of the vocabulary. A token costs two
all-reduces a layer, and one all-gather.
"""

import argparse
import statistics
import time
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional
from transformers import AutoModelForCausalLM, AutoTokenizer


def share(tensor: Tensor, dim: int) -> Tensor:
    return tensor.chunk(dist.get_world_size(), dim)[dist.get_rank()].contiguous()


class Layer:
    def __init__(self, block: Any) -> None:
        self.block = block
        attention = block.attn
        self.qkv = torch.cat([share(part, 1) for part in attention.c_attn.weight.chunk(3, 1)], 1)
        self.qkv_bias = torch.cat([share(part, 0) for part in attention.c_attn.bias.chunk(3)])
        self.merge = share(attention.c_proj.weight, 0)
        self.up, self.up_bias = share(block.mlp.c_fc.weight, 1), share(block.mlp.c_fc.bias, 0)
        self.down = share(block.mlp.c_proj.weight, 0)

    def __call__(self, x: Tensor, cache: list[Tensor], group: Any) -> Tensor:
        block = self.block
        qkv = torch.addmm(self.qkv_bias, block.ln_1(x), self.qkv)
        q, k, v = qkv.view(len(x), 3, -1, block.attn.head_dim).permute(1, 2, 0, 3)
        is_prompt = not cache
        cache[:] = (
            (k, v) if is_prompt else (torch.cat([cache[0], k], 1), torch.cat([cache[1], v], 1))
        )
        heads = functional.scaled_dot_product_attention(q, *cache, is_causal=is_prompt)
        part = heads.transpose(0, 1).flatten(1) @ self.merge
        dist.all_reduce(part, group=group)
        x = x + part + block.attn.c_proj.bias

        hidden = torch.addmm(self.up_bias, block.ln_2(x), self.up)
        part = functional.gelu(hidden, approximate="tanh") @ self.down
        dist.all_reduce(part, group=group)
        return x + part + block.mlp.c_proj.bias


class Decoder:
    def __init__(self, model: Any) -> None:
        self.body = model.transformer
        self.layers = [Layer(block) for block in self.body.h]
        self.vocabulary = share(self.body.wte.weight, 0)
        self.first_token = dist.get_rank() * -(-len(self.body.wte.weight) // dist.get_world_size())

    def generate(self, prompt: list[int], count: int, group: Any) -> list[int]:
        tokens, seen = list(prompt), 0
        caches: list[list[Tensor]] = [[] for _ in self.layers]
        best = torch.empty(2 * dist.get_world_size())
        for _ in range(count):
            x = self.body.wte.weight[tokens[seen:]] + self.body.wpe.weight[seen : len(tokens)]
            seen = len(tokens)
            for layer, cache in zip(self.layers, caches, strict=True):
                x = layer(x, cache, group)
            score, token = (self.vocabulary @ self.body.ln_f(x[-1])).max(0)
            own = torch.stack([score, (token + self.first_token).float()])
            dist.all_gather(list(best.chunk(dist.get_world_size())), own, group=group)
            tokens.append(int(best[1::2][best[::2].argmax()]))
        return tokens


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backends", nargs="*", default=["unisono"])
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()

    dist.init_process_group("unisono")
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    model = AutoModelForCausalLM.from_pretrained(arguments.model).eval()
    if model.config.n_head % dist.get_world_size() != 0:
        parser.error(f"the ranks must divide the model's {model.config.n_head} heads")
    prompt = tokenizer.encode("The fastest way to add up numbers is")
    expected = list(prompt)
    for _ in range(arguments.tokens):
        expected.append(int(model(torch.tensor([expected])).logits[0, -1].argmax()))

    decoder = Decoder(model)
    groups = {backend: dist.new_group(backend=backend) for backend in arguments.backends}
    speeds: dict[str, list[float]] = {backend: [] for backend in groups}
    for _ in range(arguments.rounds):
        for backend, group in groups.items():
            dist.barrier()
            start = time.perf_counter()
            tokens = decoder.generate(prompt, arguments.tokens, group)
            speeds[backend].append(arguments.tokens / (time.perf_counter() - start))
            if tokens != expected:
                raise SystemExit(f"{backend} gave {tokenizer.decode(tokens)!r}")

    if dist.get_rank() == 0:
        print(f"all give the unsharded model's text: {tokenizer.decode(expected)!r}")
        for backend, samples in speeds.items():
            print(f"{backend}: {statistics.median(samples):.1f} tokens a second")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
