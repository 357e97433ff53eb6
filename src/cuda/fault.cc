// Turns a kernel's fault report into an Error.
#include <atomic>

#include <unisono/cuda.hpp>

#include "core/errors.hpp"
#include "core/vote.hpp"
#include "cuda/kernel_call.hpp"

namespace unisono {
namespace {

constexpr const char* kKernelPrefix = "a collective on the GPU: ";

Error describe_mismatch(const cuda::Report& report, int ranks) {
  using namespace internal;
  std::optional<Error> error;
  const auto compare = [&](ValueOfRank values, FunctionRef<std::string(uint64_t)> says) {
    if (!error && values_differ(values, ranks))
      error = mismatch_with_majority(values, ranks, kKernelPrefix, says);
  };
  const auto bits = [&](int first, uint64_t mask) {
    return [=, &report](int rank) { return (report.seen[rank].signature >> first) & mask; };
  };
  const auto byte = [&](int index) { return bits(8 * index, 0xff); };
  compare(bits(32, 0xf), [](uint64_t value) {
    return fmt::format("called {}", value < kShapes.size() ? kShapes[value].name : "another");
  });
  compare(byte(0), [](uint64_t value) {
    return fmt::format("passed dtype {}", to_string(static_cast<DType>(value)));
  });
  compare(byte(1), [](uint64_t value) {
    return fmt::format("passed op {}", to_string(static_cast<Op>(value)));
  });
  compare(bits(36, 0xf), [](uint64_t value) { return fmt::format("passed root {}", value); });
  compare([&](int rank) { return report.seen[rank].count; },
          [](uint64_t value) { return "passed " + name_elements(value); });
  compare(byte(2), [](uint64_t value) {
    return fmt::format("ran {}",
                       value < kKernels.size() ? to_string(kKernels[value]) : "another kernel");
  });
  compare(byte(3), [](uint64_t value) { return fmt::format("launched {} blocks", value); });
  compare([&](int rank) { return report.seen[rank].signature >> 40; },
          [](uint64_t digest) {
            return fmt::format(
                "passed a label, block counts or symmetric places that hash to {:06x}", digest);
          });
  return error.value_or(Error(Code::mismatch, std::string(kKernelPrefix) + "the calls differ"));
}

}  // namespace

std::optional<Error> cuda::find_fault(const Status& status, int ranks) {
  if (ranks < 1 || ranks > max_ranks)
    internal::reject("find_fault: there are 1 to {} ranks, not {}", max_ranks, ranks);
  for (const Report& report : status.reports) {
    // Acquire: pairs with the release in the kernel's report().
    const Fault fault =
        std::atomic_ref(const_cast<Fault&>(report.fault)).load(std::memory_order_acquire);
    if (fault == Fault::none) continue;
    if (fault == Fault::mismatch) return describe_mismatch(report, ranks);
    if (fault == Fault::overlap) {
      return Error(Code::invalid_argument,
                   std::string(kKernelPrefix) +
                       "two calls ran on one workspace at once. Use one stream, or events");
    }
    std::vector<int> culprits;
    for (int rank = 0; rank < ranks; ++rank) {
      if (((report.ranks >> rank) & 1) != 0) culprits.push_back(rank);
    }
    const std::string who = kKernelPrefix + internal::name_ranks(culprits);
    if (fault == Fault::peer_lost)
      return Error(Code::peer_lost, who + " died, exited or left the clique", culprits);
    return Error(Code::timeout,
                 who + " did not come in time. If that is only slowness, raise the time-out",
                 culprits);
  }
  return std::nullopt;
}

}  // namespace unisono
