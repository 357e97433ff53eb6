// The sum of sparse tensors: each rank gathers all entries, and adds those that share an index.
#pragma once

#include <torch/csrc/distributed/c10d/Types.hpp>

#include "staging.hpp"

namespace unisono::pytorch {

// `executor` must be a blocking one, since the sizes of the later calls depend on the first's
// result.
inline void all_reduce_sparse(Communicator& comm, const at::Tensor& tensor,
                              const c10d::ReduceOp& op, Executor executor) {
  TORCH_CHECK(op.op_ == c10d::ReduceOp::SUM, "sparse tensors take only ReduceOp.SUM");
  TORCH_CHECK(tensor.is_cpu(), "a tensor is on ", tensor.device());
  const at::Tensor own = tensor.coalesce();
  const int64_t sparse_dim = own.sparse_dim();

  // If the ranks differ in their number of dimensions, the all-gather itself reports a mismatch.
  std::vector<int64_t> facts{own._nnz(), sparse_dim};
  facts.insert(facts.end(), own.sizes().begin(), own.sizes().end());
  const auto width = static_cast<int64_t>(facts.size());
  const at::Tensor table = at::empty({comm.size(), width}, at::kLong);
  comm.all_gather(facts, Buffer(table.data_ptr<int64_t>(), table.numel()), executor);
  std::vector<int64_t> counts;
  for (int rank = 0; rank < comm.size(); ++rank) {
    if (!table[rank].slice(0, 1).equal(table[0].slice(0, 1))) {
      throw Error(
          Code::mismatch,
          c10::str("all_reduce: the sparse tensors of ranks 0 and ", rank, " differ in shape"),
          {rank});
    }
    counts.push_back(table[rank][0].item<int64_t>());
  }

  const auto gather = [&](const at::Tensor& rows) {
    std::vector<int64_t> sizes = rows.sizes().vec();
    sizes[0] = table.select(1, 0).sum().item<int64_t>();
    at::Tensor all = at::empty(sizes, rows.options());
    Staging staging;
    const std::vector<Buffer> blocks = staging.out(all.split_with_sizes(counts));
    comm.all_gather(staging.in(rows), blocks, executor);
    return all;
  };
  const at::Tensor indices = gather(own._indices().t()).t();
  const at::Tensor values = gather(own._values());
  const at::AutoDispatchBelowADInplaceOrView unseen_by_autograd;
  tensor.copy_(
      at::_sparse_coo_tensor_unsafe(indices, values, own.sizes(), own.options()).coalesce());
}

}  // namespace unisono::pytorch
