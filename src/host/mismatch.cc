// Finds out how the ranks' calls differ, and words the error.
#include "host/mismatch.hpp"

#include <algorithm>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "core/errors.hpp"
#include "core/naming.hpp"
#include "core/text.hpp"
#include "core/vote.hpp"

namespace unisono::internal {
namespace {

// The bytes that one rank sends to another, and the bytes that it expects from that rank. For a
// permute, each field is 1 or 0, for yes or no.
struct PairCounts {
  uint64_t sent;
  uint64_t expected;
};

struct NamedHash {
  static constexpr size_t kMostShown = 200;

  uint64_t hash;
  std::array<char, 248> text;
};

class MismatchSearch {
 public:
  MismatchSearch(const Team& team, PeerCalls& peers, const Call& call)
      : team_(team), peers_(peers), call_(call), size_(peers.size()) {}

  bool run() {
    check_refusals();
    uint64_t checksum = 0;
    for (int rank = 0; rank < size_; ++rank) checksum += peers_.descriptor(rank).checksum;
    if (checksum != 0) check_labels();
    require(
        "called", [](const CallDescriptor& descriptor) { return descriptor.signature.collective; },
        [](uint64_t value) { return std::string(kShapes.at(value).name); });
    if (checksum != 0 && call_.shape().reduces) check_custom_ops();
    check_dtypes();
    require(
        "passed op", [](const CallDescriptor& descriptor) { return descriptor.signature.op; },
        [](uint64_t value) { return std::string(to_string(static_cast<Op>(value))); });
    require(
        "passed root", [](const CallDescriptor& descriptor) { return descriptor.signature.root; },
        [](uint64_t value) { return std::to_string(value); });
    if (!call_.shape().uneven()) require_equal_blocks();

    if (checksum != 0) reject_counts();
    check_dimensions();
    return !values_differ([&](int rank) { return peers_.descriptor(rank).signature.algorithm; },
                          size_);
  }

 private:
  using Name = FunctionRef<std::string(uint64_t)>;

  std::string prefix() const { return team_.call_name() + ": "; }

  std::string elements(uint64_t bytes) const { return name_elements(bytes / element_bytes_); }

  void require(std::string_view verb, FunctionRef<uint64_t(const CallDescriptor&)> field,
               Name name) const {
    require_all([&](int rank) { return field(peers_.descriptor(rank)); }, verb, name);
  }

  void require_all(ValueOfRank value_of, std::string_view verb, Name name,
                   std::optional<int> block = {}) const {
    if (!values_differ(value_of, size_)) return;
    const std::string topic = block ? fmt::format("for block {}, ", *block) : "";
    throw Rejection(mismatch_with_majority(value_of, size_, prefix() + topic, [&](uint64_t value) {
      return fmt::format("{} {}", verb, name(value));
    }));
  }

  void check_refusals() const {
    std::vector<int> refusers;
    for (int rank = 0; rank < size_; ++rank) {
      if (peers_.descriptor(rank).signature.is_refusal()) refusers.push_back(rank);
    }
    if (refusers.empty()) return;
    const Error cause = peers_.refusal(refusers[0]);
    for (int& rank : refusers) rank = peers_.rank_of(rank);
    const Error first = blame(team_.call_name(), refusers[0], cause);
    std::string text = first.what();
    if (refusers.size() > 1) {
      text += fmt::format(" (and {} could not make it either)",
                          name_ranks(std::span(refusers).subspan(1)));
    }
    throw Rejection(Error(first.code(), text, refusers));
  }

  // Compares what travels only as a hash. `text` is how the error words this rank's. With
  // `hash_of`, the hashes are known already, and texts are exchanged only if they differ.
  void require_same_name(ValueOfRank hash_of, const std::string& text) {
    if (values_differ(hash_of, size_)) require_same_name(0, text, &hash_of);
  }

  void require_same_name(uint64_t hash, const std::string& text,
                         const ValueOfRank* hash_of = nullptr) {
    NamedHash own{hash, {}};
    write_text(text, own.text);
    peers_.exchange_details(std::as_bytes(std::span(&own, 1)));
    const auto name_of = [&](int rank) {
      return reinterpret_cast<const NamedHash*>(peers_.details_of(rank));
    };
    const auto value_of = [&](int rank) {
      return hash_of != nullptr ? (*hash_of)(rank) : name_of(rank)->hash;
    };
    require_all(value_of, "passed", [&](uint64_t value) {
      int rank = 0;
      while (value_of(rank) != value) ++rank;
      return read_text(name_of(rank)->text);
    });
  }

  void check_dimensions() {
    const auto hash_of = [&](int rank) {
      const uint64_t hash = peers_.descriptor(rank).signature.dimensions_hash;
      return hash != 0 ? std::optional(hash) : std::nullopt;
    };
    require_same_name(hash_of, fmt::format("the shape ({})", fmt::join(call_.dimensions, ", ")));
  }

  void check_labels() {
    require_same_name(hash_label(call_.label),
                      call_.label.empty()
                          ? "no label"
                          : "the label " + quote(call_.label, NamedHash::kMostShown));
  }

  void check_custom_ops() {
    const CustomOp* custom = call_.custom;
    if (custom == nullptr)
      return require_same_name(static_cast<uint64_t>(call_.op),
                               fmt::format("op {}", to_string(call_.op)));
    require_same_name(custom->hash, fmt::format("the reduction {} of {}-byte elements",
                                                quote(custom->name, NamedHash::kMostShown),
                                                custom->element_bytes));
  }

  // A rank that passes only default-constructed buffers is left out of the comparison of dtypes.
  void check_dtypes() {
    const auto dtype_of_rank = [&](int rank) -> std::optional<uint64_t> {
      const CallDescriptor descriptor = peers_.descriptor(rank);
      const auto dtype = static_cast<DType>(descriptor.signature.dtype);
      if (descriptor.block_bytes == 0 && dtype == Buffer().dtype()) return std::nullopt;
      element_bytes_ = size_of(dtype);
      return descriptor.signature.dtype;
    };
    require_same_name(dtype_of_rank, fmt::format("dtype {}", to_string(call_.dtype)));
  }

  void require_equal_blocks() const {
    const bool per_rank = call_.shape().in.per_rank || call_.shape().out.per_rank;
    require(
        per_rank ? "passed blocks of" : "passed",
        [](const CallDescriptor& descriptor) { return descriptor.block_bytes; },
        [&](uint64_t bytes) { return elements(bytes); });
  }

  // The checksum shows only that some send and its receive disagree. One more exchange, of every
  // rank's counts, finds out which.
  [[noreturn]] void reject_counts() {
    const bool permutes = call_.collective == Collective::permute;
    // Every rank reads the counts of every pair, which is too much work in a larger group.
    constexpr int kMostRanks = 2048;
    if (size_ > kMostRanks)
      throw Rejection(
          Error(Code::mismatch, prefix() + "the ranks differ on who sends how much to whom"));
    std::vector<PairCounts> mine(size_);
    for (int peer = 0; peer < size_; ++peer) {
      const bool is_target = std::ranges::find(call_.targets, peer) != call_.targets.end();
      mine[peer] = permutes ? PairCounts{is_target ? 1U : 0U, call_.source == peer ? 1U : 0U}
                            : PairCounts{call_.outgoing(peer).size(), call_.expected_bytes(peer)};
    }
    peers_.exchange_details(std::as_bytes(std::span(mine)));
    if (!permutes) compare_block_counts();
    reject_pairs(permutes);
  }

  PairCounts counts(int rank, int peer) const {
    return reinterpret_cast<const PairCounts*>(peers_.details_of(rank))[peer];
  }

  // Checks the counts that every rank passes, for which the ranks outside the majority are blamed.
  void compare_block_counts() const {
    const Shape& shape = call_.shape();
    const auto name = [&](uint64_t bytes) { return elements(bytes); };
    const auto stated = [&](int rank, int block) {
      return shape.in.per_rank ? counts(rank, block).sent : counts(rank, block).expected;
    };
    if (shape.rooted()) {
      const auto at_root = [&](int rank) { return stated(call_.root, rank); };
      const auto own = [&](int rank) {
        return std::max(counts(rank, call_.root).sent, counts(rank, call_.root).expected);
      };
      if (!values_differ(at_root, size_)) require_all(own, "passed blocks of", name);
      return;
    }
    bool even = true;
    for (int rank = 0; rank < size_; ++rank) {
      const uint64_t first = stated(rank, 0);
      for (int peer = 0; peer < size_; ++peer) {
        even &= counts(rank, peer).sent == first && counts(rank, peer).expected == first;
      }
    }
    if (even) require_all([&](int rank) { return stated(rank, 0); }, "passed blocks of", name);
    if (shape.in.per_rank && shape.out.per_rank) return;
    for (int block = 0; block < size_; ++block) {
      require_all([&](int rank) { return stated(rank, block); }, "passed", name, block);
    }
  }

  // Checks the counts that only a sender and its receiver pass. There is no majority, so both ranks
  // are blamed.
  [[noreturn]] void reject_pairs(bool permutes) const {
    std::vector<int> ranks;
    std::string first;
    for (int from = 0; from < size_; ++from) {
      for (int to = 0; to < size_; ++to) {
        const uint64_t sent = counts(from, to).sent;
        const uint64_t expected = counts(to, from).expected;
        if (sent == expected) continue;
        ranks.insert(ranks.end(), {from, to});
        if (!first.empty()) continue;
        if (!permutes) {
          first = fmt::format("rank {} sends {} to rank {}, which expects {}", from, elements(sent),
                              to, elements(expected));
        } else if (sent != 0) {
          first =
              fmt::format("rank {0} lists rank {1} as a target, but is not its source", from, to);
        } else {
          first =
              fmt::format("rank {1} has rank {0} as its source, but is not its target", from, to);
        }
      }
    }
    throw Rejection(Error(Code::mismatch, prefix() + first, ranks));
  }

  const Team& team_;
  PeerCalls& peers_;
  const Call& call_;
  int size_;
  size_t element_bytes_ = 1;
};

}  // namespace

bool check_calls_match(const Team& team, PeerCalls& peers, const Call& call) try {
  return MismatchSearch(team, peers, call).run();
} catch (const Rejection& rejection) {
  // All ranks get the same text, so the note is about the ranks at fault alone.
  const int first = rejection.ranks().empty() ? 0 : rejection.ranks()[0];
  throw Rejection(with_group_note(rejection, team.member().options(), first));
}

}  // namespace unisono::internal
