// The NCCL transport: maps each collective to NCCL calls. A collective that NCCL lacks becomes a
// group of broadcasts, of reductions, or of sends and receives.
#include <exception>
#include <map>

#include "cuda/backend/device_transport.hpp"
#include "cuda/backend/reduction.hpp"
#include "cuda/nccl/handle.hpp"

namespace unisono::internal {
namespace nccl {
namespace {

// Temporary buffers, allocated and freed in stream order. They replace buffers that NCCL cannot
// take: it needs aligned elements, and receive buffers that overlap no send buffer.
class ScratchBuffers {
 public:
  explicit ScratchBuffers(CUstream stream) : stream_(stream) {}
  ScratchBuffers(const ScratchBuffers&) = delete;
  ScratchBuffers& operator=(const ScratchBuffers&) = delete;

  // After an error the buffers are leaked, because NCCL may still enqueue work on them.
  ~ScratchBuffers() {
    if (std::uncaught_exceptions() > exceptions_) return;
    for (const CUdeviceptr address : addresses_) driver().cuMemFreeAsync(address, stream_);
  }

  std::byte* allocate(size_t bytes) {
    CUdeviceptr address = 0;
    UNISONO_CUDA(cuMemAllocAsync, &address, bytes, stream_);
    addresses_.push_back(address);
    return reinterpret_cast<std::byte*>(address);
  }

  ConstBytes copy_if(bool needed, ConstBytes in) {
    if (!needed || in.empty()) return in;
    std::byte* copy = allocate(in.size());
    copy_on(stream_, in, copy);
    return {copy, in.size()};
  }

 private:
  CUstream stream_;
  std::vector<CUdeviceptr> addresses_;
  int exceptions_ = std::uncaught_exceptions();
};

const std::map<DType, Type> kTypes = {{DType::i8, Type::i8},
                                      {DType::u8, Type::u8},
                                      {DType::i32, Type::i32},
                                      {DType::u32, Type::u32},
                                      {DType::i64, Type::i64},
                                      {DType::u64, Type::u64},
                                      {DType::f16, Type::f16},
                                      {DType::f32, Type::f32},
                                      {DType::f64, Type::f64},
                                      {DType::bf16, Type::bf16},
                                      {DType::f8e4m3fn, Type::f8e4m3fn},
                                      {DType::f8e5m2, Type::f8e5m2}};
const std::map<Op, Operator> kOperators = {{Op::sum, Operator::sum},
                                           {Op::prod, Operator::prod},
                                           {Op::max, Operator::max},
                                           {Op::min, Operator::min},
                                           {Op::avg, Operator::avg}};

class NcclTransport final : public DeviceTransport {
 public:
  explicit NcclTransport(std::unique_ptr<Handle> handle)
      : handle_(std::move(handle)),
        rank_(handle_->info().control.rank()),
        size_(handle_->info().control.size()) {}

  Algorithm run(const Call& call, CUstream stream) override {
    if (call.collective == Collective::barrier) {
      handle_->group(stream, [&](Comm comm, CUstream on) {
        UNISONO_NCCL(ncclAllReduce, handle_->token(), handle_->token(), 1, Type::u8, Operator::max,
                     comm, on);
      });
    } else if (call.count == 0) {
      return Algorithm::vendor;
    } else if (call.shape().reduces) {
      reduce(call, stream);
    } else if (call.collective == Collective::broadcast ||
               call.collective == Collective::all_gather) {
      spread(call, stream);
    } else {
      exchange(call, stream);
    }
    return Algorithm::vendor;
  }

  void run(std::span<const Transfer> transfers, CUstream stream) override {
    for (const Transfer& transfer : transfers) {
      if (transfer.tag() != 0 || transfer.peer() == any_source)
        throw Error(Code::unsupported, "NCCL has neither tags nor any_source");
      if (transfer.count() != nullptr)
        throw Error(Code::unsupported, "NCCL needs the exact count of a receive");
      if (int* sender = transfer.sender()) *sender = transfer.peer();
    }
    handle_->group(stream, [&](Comm comm, CUstream on) {
      for (const Transfer& transfer : transfers) {
        const ConstBuffer buffer = transfer.buffer();
        if (transfer.is_send()) {
          UNISONO_NCCL(ncclSend, buffer.data(), buffer.bytes(), Type::u8, transfer.peer(), comm,
                       on);
        } else {
          UNISONO_NCCL(ncclRecv, const_cast<void*>(buffer.data()), buffer.bytes(), Type::u8,
                       transfer.peer(), comm, on);
        }
      }
    });
  }

  std::unique_ptr<DeviceTransport> split(int color, const GpuRankInfo* part) override {
    std::unique_ptr<Handle> handle = handle_->split(color, part);
    return handle ? std::make_unique<NcclTransport>(std::move(handle)) : nullptr;
  }

  std::unique_ptr<Allocation> allocate(const Steps& steps, size_t bytes) override {
    const Device& device = handle_->info().device;
    std::shared_ptr<void> memory;
    auto array = allocate_without_peer_access(steps, device, bytes, [&](size_t size) {
      handle_->free_unused_memory();
      return memory = allocate_memory(size, device);
    });
    handle_->register_array(memory, std::max<size_t>(bytes, 1));
    return array;
  }

  uint64_t place_of(const Call& call) const override { return handle_->place_of(call); }

  void register_memory(const std::shared_ptr<void>& memory, size_t bytes) override {
    handle_->register_memory(memory, bytes);
  }

  void report_faults() override { handle_->report_faults(); }
  void abort() override { handle_->abort(); }
  std::string describe() const override { return "nccl"; }

 private:
  void reduce(const Call& call, CUstream stream) {
    const Reduction reduction = Reduction::of(call);
    require_reduction("NCCL", kTypes.contains(reduction.dtype) && kOperators.contains(reduction.op),
                      call, handle_->info().options);
    const Type type = kTypes.at(reduction.dtype);
    const Operator op = kOperators.at(reduction.op);
    const size_t element = size_of(reduction.dtype);
    const auto is_misaligned = [&](ConstBytes bytes) {
      return !bytes.empty() && reinterpret_cast<uintptr_t>(bytes.data()) % element != 0;
    };

    ScratchBuffers scratch(stream);
    const Bytes wanted = call.out.block(rank_);
    std::byte* out = is_misaligned(wanted) ? scratch.allocate(wanted.size()) : wanted.data();
    std::vector<ConstBytes> inputs;
    for (int block = 0; block < (call.in.list ? size_ : 1); ++block) {
      const ConstBytes in = call.in.list
                                ? call.in.block(block)
                                : ConstBytes(call.in.block(0).data(), call.in.whole.bytes());
      inputs.push_back(scratch.copy_if(is_misaligned(in), in));
    }

    handle_->group(stream, [&](Comm comm, CUstream on) {
      const size_t count = call.block_bytes() / element;
      if (call.collective == Collective::all_reduce) {
        UNISONO_NCCL(ncclAllReduce, inputs[0].data(), out, count, type, op, comm, on);
      } else if (call.collective == Collective::reduce) {
        UNISONO_NCCL(ncclReduce, inputs[0].data(), out, count, type, op, call.root, comm, on);
      } else if (!call.in.list) {
        UNISONO_NCCL(ncclReduceScatter, inputs[0].data(), out, count, type, op, comm, on);
      } else {
        for (int root = 0; root < size_; ++root) {
          if (inputs[root].empty()) continue;
          UNISONO_NCCL(ncclReduce, inputs[root].data(), root == rank_ ? out : nullptr,
                       inputs[root].size() / element, type, op, root, comm, on);
        }
      }
    });
    copy_on(stream, {out, wanted.size()}, wanted.data());
  }

  void spread(const Call& call, CUstream stream) {
    const void* in = call.in.block(rank_).data();
    handle_->group(stream, [&](Comm comm, CUstream on) {
      if (call.collective == Collective::all_gather && !call.out.list) {
        UNISONO_NCCL(ncclAllGather, in, call.out.whole.data(), call.block_bytes(), Type::u8, comm,
                     on);
        return;
      }
      for (int root = 0; root < size_; ++root) {
        const Bytes out = call.destination(root);
        if (out.empty()) continue;
        UNISONO_NCCL(ncclBroadcast, root == rank_ ? in : out.data(), out.data(), out.size(),
                     Type::u8, root, comm, on);
      }
    });
  }

  void exchange(const Call& call, CUstream stream) {
    ScratchBuffers scratch(stream);
    std::vector<ConstBytes> sent(size_);
    for (int peer = 0; peer < size_; ++peer) {
      if (peer != rank_) sent[peer] = scratch.copy_if(call.overwrites_sent, call.outgoing(peer));
    }
    handle_->group(stream, [&](Comm comm, CUstream on) {
      for (int peer = 0; peer < size_; ++peer) {
        const Bytes out = peer != rank_ ? call.destination(peer) : Bytes();
        if (!sent[peer].empty())
          UNISONO_NCCL(ncclSend, sent[peer].data(), sent[peer].size(), Type::u8, peer, comm, on);
        if (!out.empty()) UNISONO_NCCL(ncclRecv, out.data(), out.size(), Type::u8, peer, comm, on);
      }
    });
    const Bytes own = call.destination(rank_);
    copy_on(stream, window(call.in.block(rank_), 0, own.size()), own.data());
    if (call.collective == Collective::permute && !call.source)
      clear_on(stream, call.out.block(rank_));
  }

  std::unique_ptr<Handle> handle_;
  int rank_;
  int size_;
};

}  // namespace
}  // namespace nccl

std::unique_ptr<DeviceTransport> start_nccl_transport(const GpuRankInfo& info) {
  return std::make_unique<nccl::NcclTransport>(nccl::Handle::create(info));
}

}  // namespace unisono::internal
