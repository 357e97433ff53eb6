// The checks of one rank's arguments: buffers, dtypes, ranks and overlaps.
#include "core/checker.hpp"

#include <algorithm>
#include <cstddef>

#include <fmt/format.h>

#include "core/errors.hpp"
#include "core/repeat.hpp"
#include "core/text.hpp"
#include "core/token.hpp"

namespace unisono::internal {
namespace {

void check_timeout(Millis timeout) {
  if (timeout <= Millis(0)) reject("the time-out is {} ms, and must be positive", timeout.count());
}

void check_buffer(const char* role, ConstBuffer buffer) {
  constexpr size_t kMostElements = PTRDIFF_MAX / size_of(DType::c128);
  if (size_of(buffer.dtype()) == 0) {
    reject("the {} has the unknown dtype {}", role, static_cast<int>(buffer.dtype()));
  }
  if (buffer.count() > kMostElements) {
    reject("the {} has {} elements, more than memory holds", role, buffer.count());
  }
  if (buffer.count() != 0 && buffer.data() == nullptr) {
    reject("the {} is a null pointer with {} elements", role, buffer.count());
  }
}

// Finds the dtype that all of a call's buffers share. Empty buffers count only if every buffer is
// empty. Among empty buffers any other dtype wins over u8, which a default-constructed buffer has.
class CommonDType {
 public:
  void add(ConstBuffer buffer) {
    if (buffer.count() == 0) {
      if (!is_fixed_ && dtype_ == DType::u8) dtype_ = buffer.dtype();
      return;
    }
    if (is_fixed_ && buffer.dtype() != dtype_) {
      reject("its buffers mix {} and {}", to_string(dtype_), to_string(buffer.dtype()));
    }
    dtype_ = buffer.dtype();
    is_fixed_ = true;
  }

  DType get() const { return dtype_; }
  bool stated() const { return is_fixed_ || dtype_ != DType::u8; }

 private:
  DType dtype_ = DType::u8;
  bool is_fixed_ = false;
};

// Checks an operand and works out where its blocks are.
template <class B, class Byte>
void lay_out(const char* role, Operand<B, Byte>& operand, bool per_rank, size_t ranks,
             CommonDType& dtype) {
  if (operand.list) {
    if (operand.list->size() != ranks) {
      reject("the {} lists {} buffers for {} ranks", role, operand.list->size(), ranks);
    }
    for (const B& buffer : *operand.list) {
      check_buffer(role, buffer);
      dtype.add(buffer);
    }
    return;
  }
  check_buffer(role, operand.whole);
  dtype.add(operand.whole);
  operand.block_bytes = operand.whole.bytes();
  if (per_rank) {
    if (operand.whole.count() % ranks != 0) {
      reject("the {} has {} elements, which do not divide among {} ranks", role,
             operand.whole.count(), ranks);
    }
    operand.block_bytes /= ranks;
    operand.stride = operand.block_bytes;
  }
}

[[noreturn, gnu::cold, gnu::noinline]] void reject_pair(DType dtype, Op op) {
  throw Error(Code::unsupported,
              fmt::format("{} has no meaning on {}", to_string(op), to_string(dtype)));
}

void check_op(DType dtype, Op op, bool has_dtype) {
  if (is_custom(op)) reject("the op is that of a reduction which has been destroyed");
  if (op < Op::sum || op > Op::bit_xor) reject("the op {} is unknown", static_cast<int>(op));
  if (has_dtype && !is_supported(dtype, op)) {
    reject_pair(dtype, op);
  }
}

[[gnu::noinline]] void check_custom_op(Call& call, int ranks) {
  const CustomOp& custom = *call.custom;
  if (custom.dtype && call.dtype != custom.dtype && call.dtype != DType::u8) {
    reject("the buffers are {}, but the reduction {} is for {}", to_string(call.dtype),
           quote(custom.name, 80), to_string(*custom.dtype));
  }
  for (int rank = 0; rank < (call.in.list ? ranks : 1); ++rank) {
    if (const size_t bytes = call.in.block(rank).size(); bytes % custom.element_bytes != 0) {
      reject("a block has {} bytes, but the elements of the reduction {} have {} each", bytes,
             quote(custom.name, 80), custom.element_bytes);
    }
  }
  call.op = Op::sum;  // equal on all ranks, which compare the name instead
}

// One term of Call::checksum. The sender adds the term and the receiver subtracts it, so the two
// cancel if both ranks agree on the size.
uint64_t checksum_term(int from, int to, size_t bytes) {
  const auto pair = (static_cast<uint64_t>(from) << 32) + static_cast<uint64_t>(to) + 1;
  return scramble(scramble(pair) + bytes);
}

uintptr_t address_of(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer); }

void check_signal_word(const uint64_t* word) {
  if (word == nullptr || address_of(word) % sizeof(*word) != 0) {
    reject("the signal is null, or not aligned to 8 bytes");
  }
}

void check_alike(const char* first_role, ConstBuffer first, const char* second_role,
                 ConstBuffer second) {
  check_buffer(first_role, first);
  check_buffer(second_role, second);
  CommonDType dtype;
  dtype.add(first);
  dtype.add(second);
  if (first.count() != second.count()) {
    reject("the {} has {} but the {} has {}", first_role, name_elements(first.count()), second_role,
           second.count());
  }
}

}  // namespace

void check_in_and_out(ConstBuffer in, ConstBuffer out) {
  check_alike("input", in, "output", out);
  const uintptr_t apart = std::max(address_of(in.data()), address_of(out.data())) -
                          std::min(address_of(in.data()), address_of(out.data()));
  if (apart != 0 && apart < out.bytes())
    reject("the output overlaps the input, and not as the in-place form does");
}

void check_rank(const char* role, int rank, int size) {
  if (rank < 0 || rank >= size)
    reject("the {} is {}, but the ranks are 0 to {}", role, rank, size - 1);
}

void check_array(size_t count, DType dtype) { check_buffer("array", {&count, count, dtype}); }

Checker::Checker(int rank, int size) : rank_(rank), size_(size) {
  constexpr size_t kSpareTransfers = 64;
  const auto ranks = static_cast<size_t>(size);
  call_extents_.reserve(2 * ranks);
  sorted_targets_.reserve(ranks);
  transfer_extents_.reserve((2 * ranks) + kSpareTransfers);
}

// All-reduce gets its own inlined copy of the checks. The collective is a constant there, so the
// compiler drops the branches that cannot apply.
[[gnu::flatten]] void Checker::check(Call& call) {
  if (call.collective == Collective::all_reduce && !call.in.list && !call.out.list)
    return check_as(Collective::all_reduce, call);
  check_as(call.collective, call);
}

void Checker::check_as(Collective collective, Call& call) {
  const Shape& shape = shape_of(collective);
  check_timeout(call.timeout);
  if (shape.rooted()) check_rank("root", call.root);
  if (shape.in.root_only) call.source = call.root;

  const bool permutes = collective == Collective::permute;
  const bool sends = permutes ? !call.targets.empty() : !shape.in.root_only || call.root == rank_;
  const bool receives = !shape.out.root_only || call.root == rank_;
  if (!sends) call.in = Input();
  if (!receives) call.out = Output();

  CommonDType dtype;
  lay_out("input", call.in, shape.in.per_rank, size_, dtype);
  lay_out("output", call.out, shape.out.per_rank, size_, dtype);
  call.dtype = dtype.get();
  if (call.custom != nullptr) {
    check_custom_op(call, size_);
  } else if (shape.reduces) {
    check_op(call.dtype, call.op, dtype.stated());
  }

  const size_t element = size_of(call.dtype);
  const size_t own_in = call.in.block(rank_).size();
  const size_t own_out = call.out.block(rank_).size();
  if (sends && receives && own_in != own_out) {
    reject("{} has {} elements but {} has {}",
           shape.in.per_rank ? "its own block of the input" : "the input", own_in / element,
           shape.out.per_rank ? "its own block of the output" : "the output", own_out / element);
  }
  call.count = count_of(std::max(own_in, own_out), call.dtype);

  if (permutes) check_permute(call);
  if (shape.uneven()) count_blocks(call);
  if (!call.label.empty() || call.custom != nullptr) [[unlikely]] {
    add_names(call);
  }
  if (!call.dimensions.empty() && (shape.reduces || collective == Collective::broadcast))
    call.dimensions_hash = hash_dimensions(call.dimensions);
  check_overlap(shape, call);
}

[[gnu::noinline]] void Checker::check_permute(Call& call) {
  if (call.source) {
    check_rank("source", *call.source);
    call.checksum -= checksum_term(*call.source, rank_, 0);
  }
  for (const int target : call.targets) {
    check_rank("target", target);
    call.checksum += checksum_term(rank_, target, 0);
  }
  sorted_targets_.assign(call.targets.begin(), call.targets.end());
  if (const auto twice = find_repeat(sorted_targets_))
    reject("the target {} is listed twice", *twice);
}

// Each rank adds a term for its edge to the next rank of a ring, and subtracts the term for the
// previous rank's edge. So the terms cancel if all ranks have the same label and custom op. A rank
// with neither adds nothing.
[[gnu::noinline]] void Checker::add_names(Call& call) const {
  const uint64_t hash = hash_label(call.label) + (call.custom != nullptr ? call.custom->hash : 0);
  call.checksum +=
      checksum_term(rank_, size_, hash) - checksum_term((rank_ + size_ - 1) % size_, size_, hash);
}

void Checker::count_blocks(Call& call) const {
  size_t longest = 0;
  for (int peer = 0; peer < size_; ++peer) {
    const size_t sent = call.outgoing(peer).size();
    const size_t expected = call.expected_bytes(peer);
    longest = std::max({longest, sent, expected});
    call.checksum += checksum_term(rank_, peer, sent) - checksum_term(peer, rank_, expected);
  }
  call.count = count_of(longest, call.dtype);
}

void Checker::check_overlap(const Shape& shape, Call& call) {
  const bool exchanges = shape.in.per_rank && shape.out.per_rank;
  const auto in_place = [&](int rank) {
    const ConstBytes in = call.in.block(rank);
    const Bytes out = call.out.block(rank);
    return !in.empty() && in.data() == out.data() && in.size() == out.size();
  };

  bool conflict = false;
  if (!call.in.list && !call.out.list) {
    const uintptr_t in = address_of(call.in.whole.data());
    const uintptr_t out = address_of(call.out.whole.data());
    if (std::max(in, out) >= std::min(in + call.in.whole.bytes(), out + call.out.whole.bytes()))
        [[likely]] {
      return;
    }
    conflict = !in_place(rank_);
    call.overwrites_sent = exchanges || call.collective == Collective::permute;
  } else {
    call_extents_.clear();
    const auto add = [&](ConstBytes block, bool written) {
      const uintptr_t begin = address_of(block.data());
      if (!block.empty()) call_extents_.push_back({begin, begin + block.size(), written});
    };
    for (int rank = 0; rank < size_; ++rank) {
      const bool own = rank == rank_;
      if (own || shape.out.per_rank) add(call.out.block(rank), true);
      if (!own && !shape.in.per_rank) continue;
      if ((own || exchanges) && in_place(rank)) {
        call.overwrites_sent |= !own;
      } else {
        add(call.in.block(rank), false);
      }
    }
    conflict = any_conflict(call_extents_);
  }
  if (conflict) reject("an output overlaps another buffer, and not as the in-place form does");
}

[[gnu::noinline]] bool Checker::any_conflict(std::span<Extent> extents) {
  std::ranges::sort(extents, {}, &Extent::begin);
  uintptr_t any_end = 0;
  uintptr_t written_end = 0;
  for (const Extent& extent : extents) {
    if (extent.begin < (extent.written ? any_end : written_end)) return true;
    any_end = std::max(any_end, extent.end);
    if (extent.written) written_end = std::max(written_end, extent.end);
  }
  return false;
}

void Checker::check(std::span<const Transfer> transfers, Millis timeout) {
  check_timeout(timeout);
  for (const Transfer& transfer : transfers) {
    check_buffer("buffer", transfer.buffer());
    if (transfer.is_send() || transfer.peer() != any_source) {
      check_rank(transfer.is_send() ? "target" : "source", transfer.peer());
    }
    if (transfer.tag() < 0) reject("the tag is {}, and must not be negative", transfer.tag());
  }
  if (transfers.size() < 2) return;
  // An exchange of two buffers that lie apart needs no lock.
  const ConstBuffer first = transfers[0].buffer();
  const ConstBuffer last = transfers[1].buffer();
  const uintptr_t gap = address_of(last.data()) - address_of(first.data());
  if (transfers.size() == 2 && gap >= first.bytes() && -gap >= last.bytes()) return;

  const std::scoped_lock lock(transfer_mutex_);
  transfer_extents_.clear();
  for (const Transfer& transfer : transfers) {
    const uintptr_t begin = address_of(transfer.buffer().data());
    const size_t bytes = transfer.buffer().bytes();
    if (bytes != 0) transfer_extents_.push_back({begin, begin + bytes, !transfer.is_send()});
  }
  if (any_conflict(transfer_extents_)) reject("a receive overlaps another buffer of the group");
}

void Checker::check_copy(ConstBuffer to, ConstBuffer from, const char* role, int peer) const {
  check_rank(role, peer);
  check_alike("destination", to, "source", from);
}

void Checker::check(const Signal& signal) {
  check_signal_word(signal.word);
  if (signal.op != SignalOp::set && signal.op != SignalOp::add) {
    reject("the signal op {} is unknown", static_cast<int>(signal.op));
  }
}

void Checker::check(const SignalWait& wait) const {
  check_signal_word(wait.word);
  check_timeout(wait.when.timeout);
  if (wait.source != any_source) check_rank("source", wait.source);
  if (wait.compare < Compare::eq || wait.compare > Compare::le) {
    reject("the comparison {} is unknown", static_cast<int>(wait.compare));
  }
}

}  // namespace unisono::internal
