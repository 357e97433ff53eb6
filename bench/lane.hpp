// One rank's buffers for one collective, and its part in a burst of calls.
#pragma once

#include <algorithm>
#include <array>
#include <chrono>
#include <cstring>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

#include <unisono/mpi.hpp>

namespace race {

enum class Collective {
  all_reduce,
  all_gather,
  reduce_scatter,
  all_to_all,
  skewed,
  broadcast,
  fixed_broadcast,
  reduce,
  gather,
  scatter,
  ping_pong,
  async,
  overlap,
  halo,
  group,
  own_op
};

struct Work {
  size_t bytes;  // of the longer buffer
  bool quick;    // too few calls to measure anything, for trying the scripts
  Collective collective = Collective::all_reduce;
  unisono::DType dtype = unisono::DType::f32;
  bool symmetric = false;
  bool in_place = false;
  // The offset of the input from alignment. The output and the next rank get different offsets.
  size_t misalignment = 0;
  size_t extra_elements = 0;
  bool has_slow_link = false;  // so that few calls make a burst
};

// `skewed` is an all-to-all as in a mixture of experts: the last rank sends nothing, and each of
// the others sends over half of its input to the next rank. `async` is an all-reduce that is waited
// for at once, `overlap` one whose caller sleeps first, and `own_op` one whose sum is a plain loop
// of the user's. `halo` starts a receive and a send and waits for both, and `group` is the same in
// one call. Data is always fresh: each call's output is read, and its input rewritten.
class Lane {
 public:
  Lane(unisono::Communicator& comm, const Work& work) : comm_(comm), work_(work) {
    const bool gathers = is(Collective::all_gather) || is(Collective::gather) || exchanges();
    const bool scatters = is(Collective::reduce_scatter) || is(Collective::scatter) || exchanges();
    const size_t blocks = gathers || scatters ? comm.size() : 1;
    block_ = std::max<size_t>(work.bytes / size_of(work.dtype) / blocks, 1) + work.extra_elements;
    in_ = allocate(block_ * (scatters ? blocks : 1), 1);
    out_ = work.in_place ? in_ : allocate(block_ * (gathers ? blocks : 1), 2);
    for (size_t i = 0; i < in_.count(); ++i) write(in_, i, input(comm.rank(), i));
    if (is(Collective::skewed)) divide_unevenly();
    const bool is_root = comm.rank() == 0;
    if (is(Collective::fixed_broadcast)
            ? is_root
            : !is_root && (is(Collective::reduce) || is(Collective::gather)))
      out_ = out_.slice(0, 0);
    if (!is_root && (is(Collective::scatter) || is(Collective::fixed_broadcast)))
      in_ = in_.slice(0, 0);
  }

  // For a symmetric lane: another rank's input or output.
  float* peers(bool output, int rank) {
    return reinterpret_cast<float*>(arrays_.at(output ? 1 : 0).peer(rank).data());
  }

  double time_unisono() {
    return burst([&] {
      switch (work_.collective) {
        case Collective::all_reduce:
          return comm_.all_reduce(in_, out_);
        case Collective::own_op:
          return comm_.all_reduce(in_, out_, own_sum());
        case Collective::all_gather:
          return comm_.all_gather(in_, out_);
        case Collective::reduce_scatter:
          return comm_.reduce_scatter(in_, out_);
        case Collective::all_to_all:
          return comm_.all_to_all(in_, out_);
        case Collective::reduce:
          return comm_.reduce(in_, out_, 0);
        case Collective::gather:
          return comm_.gather(in_, out_, 0);
        case Collective::scatter:
          return comm_.scatter(in_, out_, 0);
        case Collective::skewed:
          return comm_.all_to_all(sent_.blocks, received_.blocks);
        case Collective::ping_pong:
          ping_pong([&](int peer) { comm_.send(in_, peer); },
                    [&](int peer) { comm_.recv(out_, peer); });
          return unisono::Future();
        case Collective::async:
        case Collective::overlap: {
          const unisono::Future call = comm_.all_reduce(in_, out_, unisono::async);
          do_other_work();
          return call.wait(), unisono::Future();
        }
        case Collective::halo: {
          const unisono::Future receive = comm_.recv(out_, partner(), 0, unisono::async);
          const unisono::Future send = comm_.send(in_, partner(), 0, unisono::async);
          return receive.wait(), send.wait(), unisono::Future();
        }
        case Collective::group:
          return comm_.group(
              {unisono::Transfer::recv(out_, partner()), unisono::Transfer::send(in_, partner())});
        default:
          return comm_.broadcast(broadcast_buffer(), root_);
      }
    });
  }

  double time_mpi() {
    const auto count = static_cast<int>(block_);
    MPI_Comm world = MPI_COMM_WORLD;
    return burst</*kIsMpi=*/true>([&] {
      switch (work_.collective) {
        case Collective::all_reduce:
          return MPI_Allreduce(work_.in_place ? MPI_IN_PLACE : in_.data(), out_.data(), count,
                               MPI_FLOAT, MPI_SUM, world);
        case Collective::own_op:
          return MPI_Allreduce(in_.data(), out_.data(), count, MPI_FLOAT, own_mpi_sum(), world);
        case Collective::all_gather:
          return MPI_Allgather(in_.data(), count, MPI_FLOAT, out_.data(), count, MPI_FLOAT, world);
        case Collective::reduce_scatter:
          return MPI_Reduce_scatter_block(in_.data(), out_.data(), count, MPI_FLOAT, MPI_SUM,
                                          world);
        case Collective::all_to_all:
          return MPI_Alltoall(in_.data(), count, MPI_FLOAT, out_.data(), count, MPI_FLOAT, world);
        case Collective::reduce:
          return MPI_Reduce(in_.data(), out_.data(), count, MPI_FLOAT, MPI_SUM, 0, world);
        case Collective::gather:
          return MPI_Gather(in_.data(), count, MPI_FLOAT, out_.data(), count, MPI_FLOAT, 0, world);
        case Collective::scatter:
          return MPI_Scatter(in_.data(), count, MPI_FLOAT, out_.data(), count, MPI_FLOAT, 0, world);
        case Collective::group:
          return MPI_Sendrecv(in_.data(), count, MPI_FLOAT, partner(), 0, out_.data(), count,
                              MPI_FLOAT, partner(), 0, world, MPI_STATUS_IGNORE);
        case Collective::skewed:
          return MPI_Alltoallv(in_.data(), sent_.counts.data(), sent_.starts.data(), MPI_FLOAT,
                               out_.data(), received_.counts.data(), received_.starts.data(),
                               MPI_FLOAT, world);
        case Collective::ping_pong:
          ping_pong([&](int peer) { MPI_Send(in_.data(), count, MPI_FLOAT, peer, 0, world); },
                    [&](int peer) {
                      MPI_Recv(out_.data(), count, MPI_FLOAT, peer, 0, world, MPI_STATUS_IGNORE);
                    });
          return MPI_SUCCESS;
        case Collective::halo: {
          std::array<MPI_Request, 2> requests{};
          MPI_Irecv(out_.data(), count, MPI_FLOAT, partner(), 0, world, requests.data());
          MPI_Isend(in_.data(), count, MPI_FLOAT, partner(), 0, world, &requests[1]);
          return MPI_Waitall(2, requests.data(), MPI_STATUSES_IGNORE);
        }
        case Collective::async:
        case Collective::overlap: {
          MPI_Request request = MPI_REQUEST_NULL;
          MPI_Iallreduce(in_.data(), out_.data(), count, MPI_FLOAT, MPI_SUM, world, &request);
          do_other_work();
          return MPI_Wait(&request, MPI_STATUS_IGNORE);
        }
        default:
          return MPI_Bcast(broadcast_buffer().data(), count, MPI_FLOAT, root_, world);
      }
    });
  }

  // Returns the microseconds per call, on the slowest rank. The first call only warms the caches.
  // An MPI moves data only within its own calls. So the ranks first meet in one of those, or a
  // rank that waits in Unisono could strand a peer whose call has not ended.
  template <bool kIsMpi = false, class Call>
  double burst(const Call& call) {
    constexpr size_t kBytesInBurst = 32 << 20;
    const size_t most_calls = work_.has_slow_link || is(Collective::overlap) ? 10
                              : comm_.size() > 2                             ? 200
                                                                             : 2000;
    const size_t calls =
        work_.quick ? 2 : std::clamp<size_t>(kBytesInBurst / work_.bytes, 2, most_calls);
    for_samples([&](size_t i) { write(out_, i, work_.in_place ? input(comm_.rank(), i) : -1); });
    const auto next = [&] {
      if (is(Collective::broadcast)) root_ = (root_ + 1) % comm_.size();
      call();
    };
    next();
    check();
    if constexpr (kIsMpi) MPI_Barrier(MPI_COMM_WORLD);
    comm_.barrier();
    const auto start = std::chrono::steady_clock::now();
    for (size_t i = 0; i < calls; ++i) {
      next();
      touch();
    }
    double micros =
        std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start).count();
    if constexpr (kIsMpi) MPI_Barrier(MPI_COMM_WORLD);
    comm_.all_reduce({&micros, 1}, unisono::Op::max);
    if (!work_.in_place) check();
    return micros / static_cast<double>(calls);
  }

 private:
  // One side of a skewed all-to-all, for both libraries.
  struct Division {
    void add(unisono::Buffer whole, size_t count) {
      starts.push_back(counts.empty() ? 0 : starts.back() + counts.back());
      counts.push_back(static_cast<int>(count));
      blocks.push_back(whole.slice(starts.back(), count));
    }

    std::vector<int> counts;
    std::vector<int> starts;
    std::vector<unisono::Buffer> blocks;
  };

  static unisono::Op own_sum() {
    static const auto sum = unisono::Reduction::of<float>("sum", std::plus());
    return sum;
  }

  // It is declared to commute, which leaves MPI all its algorithms.
  static MPI_Op own_mpi_sum() {
    static MPI_Op sum = [] {
      MPI_Op op = MPI_OP_NULL;
      MPI_Op_create(
          [](void* __restrict in, void* __restrict inout, int* count, MPI_Datatype* /*type*/) {
            for (int i = 0, end = *count; i < end; ++i)
              static_cast<float*>(inout)[i] += static_cast<float*>(in)[i];
          },
          1, &op);
      return op;
    }();
    return sum;
  }

  bool is(Collective collective) const { return work_.collective == collective; }
  bool exchanges() const { return is(Collective::all_to_all) || is(Collective::skewed); }

  // A sleep stands for work on another device, and is a little longer than the call.
  void do_other_work() const {
    constexpr size_t kBytesPerMicrosecond = 2500;
    if (is(Collective::overlap))
      std::this_thread::sleep_for(
          std::chrono::microseconds(300 + (work_.bytes / kBytesPerMicrosecond)));
  }

  size_t skewed_count(int from, int to) const {
    if (from == comm_.size() - 1) return 0;
    return to == from + 1 ? (block_ * comm_.size()) - (block_ / 2 * (comm_.size() - 1))
                          : block_ / 2;
  }

  void divide_unevenly() {
    size_t total = 0;
    for (int peer = 0; peer < comm_.size(); ++peer) total += skewed_count(peer, comm_.rank());
    out_ = allocate(total, 2);
    for (int peer = 0; peer < comm_.size(); ++peer) {
      sent_.add(in_, skewed_count(comm_.rank(), peer));
      received_.add(out_, skewed_count(peer, comm_.rank()));
    }
  }

  // Ranks 0 and 1 form a pair, and so on. A last rank that is left over exchanges with itself.
  int partner() const { return std::min(comm_.rank() ^ 1, comm_.size() - 1); }

  template <class Send, class Receive>
  void ping_pong(const Send& send, const Receive& receive) const {
    if (partner() == comm_.rank()) return void(std::memcpy(out_.data(), in_.data(), in_.bytes()));
    if (comm_.rank() < partner()) send(partner());
    receive(partner());
    if (comm_.rank() > partner()) send(partner());
  }

  unisono::Buffer allocate(size_t count, size_t side) {
    const size_t offset = work_.misalignment * (side + (2 * comm_.rank()));
    const size_t bytes = (count * size_of(work_.dtype)) + (work_.misalignment != 0 ? 4096 : 0);
    void* data = work_.symmetric
                     ? arrays_.emplace_back(comm_.allocate<std::byte>(bytes)).data()
                     : memory_.emplace_back(unisono::Collectives().allocate(bytes)).data();
    return {static_cast<std::byte*>(data) + offset, count, work_.dtype};
  }

  unisono::Buffer broadcast_buffer() const { return root_ == comm_.rank() ? in_ : out_; }

  // Small whole numbers, whose sum is exact in any order and any type.
  static float input(int rank, size_t index) { return static_cast<float>(rank + (index % 13)); }

  float expected(size_t index) const {
    if (is(Collective::ping_pong) || is(Collective::halo) || is(Collective::group))
      return input(partner(), index);
    if (is(Collective::skewed)) {
      int sender = 0;
      while (index >= skewed_count(sender, comm_.rank()))
        index -= skewed_count(sender++, comm_.rank());
      for (int lower = 0; lower < comm_.rank(); ++lower) index += skewed_count(sender, lower);
      return input(sender, index);
    }
    const auto from = static_cast<int>(index / block_);
    const size_t own = (comm_.rank() * block_) + (index % block_);
    if (is(Collective::scatter)) return input(0, own);
    if (is(Collective::all_gather) || is(Collective::gather)) return input(from, index % block_);
    if (is(Collective::all_to_all)) return input(from, own);
    if (is(Collective::broadcast) || is(Collective::fixed_broadcast)) return input(root_, index);
    float sum = 0;
    for (int rank = 0; rank < comm_.size(); ++rank)
      sum += input(rank, is(Collective::reduce_scatter) ? own : index);
    return sum;
  }

  template <class Body>
  void with_bits_of(float value, const Body& body) const {
    if (work_.dtype == unisono::DType::bf16) return body(unisono::bf16(value));
    if (work_.dtype == unisono::DType::f16) return body(unisono::f16(value));
    body(value);
  }

  static void* place(unisono::Buffer buffer, size_t index) { return buffer.slice(index, 1).data(); }

  void write(unisono::Buffer buffer, size_t index, float value) const {
    with_bits_of(value, [&](auto bits) { std::memcpy(place(buffer, index), &bits, sizeof(bits)); });
  }

  // Visits every element of a short output, and one element in every page of a long one.
  template <class Body>
  void for_samples(const Body& body) const {
    const size_t step = out_.count() > (1 << 16) ? 509 : 1;
    for (size_t left = out_.count(); left > 0; left -= std::min(left, step)) body(left - 1);
  }

  void check() const {
    if (is(Collective::broadcast) && root_ == comm_.rank()) return;
    for_samples([&](size_t i) {
      with_bits_of(expected(i), [&](auto bits) {
        const auto wanted = std::as_bytes(std::span(&bits, 1));
        if (std::memcmp(place(out_, i), wanted.data(), wanted.size()) != 0)
          throw std::runtime_error("element " + std::to_string(i) + " is wrong");
      });
    });
  }

  // Reads each cache line of the output and writes each of the input, as a program would.
  void touch() const {
    constexpr size_t kLine = 64;
    const auto* out = static_cast<volatile unsigned char*>(out_.data());
    auto* in = static_cast<volatile unsigned char*>(in_.data());
    for (size_t at = 0; at < out_.bytes(); at += kLine) std::ignore = +out[at];
    for (size_t at = 0; at < in_.bytes(); at += kLine) in[at] = in[at] + 0;
  }

  unisono::Communicator& comm_;
  Work work_;
  size_t block_;
  int root_ = 0;
  std::vector<unisono::Memory> memory_;
  std::vector<unisono::SymmetricArray<std::byte>> arrays_;
  unisono::Buffer in_;
  unisono::Buffer out_;
  Division sent_;
  Division received_;
};

}  // namespace race
