// Builds a kernel's arguments, including the signature by which ranks compare their calls.
#include "cuda/kernel_call.hpp"

#include "core/token.hpp"

namespace unisono::internal {
namespace {

using cuda::kernels::kPackBytes;

cuda::kernels::Span span_of(ConstBytes bytes) {
  const bool aligned = reinterpret_cast<uintptr_t>(bytes.data()) % kPackBytes == 0;
  return {reinterpret_cast<unsigned char*>(const_cast<std::byte*>(bytes.data())), bytes.size(),
          aligned ? bytes.size() / kPackBytes : 0};
}

// Hashes what the ranks must agree on and the signature has no field for: the label, the sizes of
// uneven blocks, and where the buffers lie in symmetric memory.
uint64_t digest_of(const Call& call, int ranks, const SymmetricBuffers& symmetric) {
  uint64_t digest = hash_label(call.label);
  const auto add = [&](uint64_t value) { digest = scramble(digest + value); };
  for (int rank = 0; rank < ranks; ++rank) {
    const size_t bytes = std::max(call.in.list ? call.in.block(rank).size() : 0,
                                  call.out.list ? call.out.block(rank).size() : 0);
    if (call.in.list || call.out.list) add(call.block_bytes() - bytes);
  }
  for (const auto& place : {symmetric.in, symmetric.out}) {
    if (!place) continue;
    add(place->array + 1);
    add(place->offset);
  }
  return digest;
}

// Points the direct kernel's spans at this rank's share of every rank's buffers. The share is a
// slice of an all-reduce, or this rank's block of a reduce-scatter or an all-gather.
void set_direct_spans(cuda::kernels::Arguments& arguments, const Call& call,
                      const SymmetricBuffers& symmetric) {
  constexpr size_t kLineBytes = 128;
  const size_t ranks = arguments.group.ranks;
  const int own = static_cast<int>(arguments.group.rank);
  const size_t total = call.block_bytes() * (call.shape().uneven() ? ranks : 1);
  const size_t each = call.shape().uneven()
                          ? call.block_bytes()
                          : (total + (ranks * kLineBytes) - 1) / (ranks * kLineBytes) * kLineBytes;
  const auto share = [&](const SymmetricPlace& place, size_t rank) {
    return span_of(window(ConstBytes(place.copies[rank], total), own * each, each));
  };
  for (size_t rank = 0; rank < ranks; ++rank) {
    if (symmetric.in) arguments.in[rank] = share(*symmetric.in, rank);
    if (symmetric.out) arguments.out[rank] = share(*symmetric.out, rank);
  }
  if (!symmetric.in) arguments.in[own] = span_of(call.in.block(own));
  if (!symmetric.out) arguments.out[own] = span_of(call.out.block(own));
  arguments.bytes = arguments.in[own].bytes;
}

}  // namespace

Call all_reduce_call(ConstBuffer in, Buffer out, Op op, Millis timeout) {
  Call call(Collective::all_reduce, in, out, op);
  call.dtype = out.dtype();
  call.count = out.count();
  call.in.block_bytes = call.out.block_bytes = out.bytes();
  call.timeout = timeout;
  return call;
}

cuda::kernels::Arguments kernel_arguments(const cuda::AllReduceArguments& group, const Call& call,
                                          Algorithm algorithm, unsigned blocks,
                                          const SymmetricBuffers& symmetric) {
  const int ranks = static_cast<int>(group.ranks);
  cuda::kernels::Arguments arguments{};
  arguments.group = group;
  arguments.group.dtype = lane_type_of(call);
  arguments.group.op = call.op;
  arguments.group.count = call.count;
  arguments.bytes = call.block_bytes();
  arguments.reduces = call.shape().reduces;
  // For a staged all-reduce the upper four bytes are zero, as version 1 of the kernel protocol
  // requires.
  arguments.signature = static_cast<uint64_t>(call.dtype) | (static_cast<uint64_t>(call.op) << 8) |
                        (index_of_kernel(algorithm) << 16) | (uint64_t{blocks} << 24) |
                        (static_cast<uint64_t>(call.collective) << 32) |
                        (static_cast<uint64_t>(call.root) << 36) |
                        (digest_of(call, ranks, symmetric) << 40);
  if (algorithm == Algorithm::direct)
    return set_direct_spans(arguments, call, symmetric), arguments;
  // These two kernels send a reduce's input to its root alone. The others slice in[0].
  const bool is_sent_whole = algorithm == Algorithm::inlined || algorithm == Algorithm::one_shot;
  for (int rank = 0; rank < ranks; ++rank) {
    arguments.in[rank] = span_of(is_sent_whole ? call.outgoing(rank) : call.in.block(rank));
    arguments.out[rank] = span_of(call.out.block(rank));
  }
  return arguments;
}

}  // namespace unisono::internal
