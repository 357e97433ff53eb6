// The internal collectives that make up one larger operation, such as a set-up or an allocation.
#pragma once

#include <functional>
#include <type_traits>
#include <vector>

#include "core/backend.hpp"
#include "core/backoff.hpp"
#include "core/errors.hpp"
#include "core/text.hpp"
#include "core/vote.hpp"

namespace unisono::internal {

// A step runs a function on every rank and all-gathers the results. If the function throws on any
// rank, every rank throws that error, and the group stays usable.
class Steps {
 public:
  // Runs the steps on the backend `control`, for example to set up a GPU backend on top of it.
  Steps(Backend& control, Millis timeout, Collective collective = Collective::set_up)
      : Steps(collective, control.rank(), control.size(), timeout,
              [&control](const Call& call) { control.run(call); }) {}

  Steps(Collective collective, int rank, int size, Millis timeout,
        std::function<void(const Call&)> run)
      : collective_(collective),
        rank_(rank),
        size_(size),
        timeout_(timeout),
        run_(std::move(run)) {}

  int rank() const { return rank_; }
  int size() const { return size_; }
  Millis timeout() const { return timeout_; }

  // Runs `body` on this rank, and returns the results of all ranks, in rank order.
  template <class Body>
  auto gather(const Body& body) const {
    using Entry = std::decay_t<decltype(body())>;
    static_assert(std::is_trivially_copyable_v<Entry>);
    std::vector<Entry> entries;
    Call call(collective_);
    call.timeout = timeout_;
    const std::optional<Error> cause = caught([&] {
      entries.resize(size_);
      const Entry& mine = entries[rank_] = body();
      call = make_all_gather(collective_, std::as_bytes(std::span(&mine, 1)),
                             std::as_writable_bytes(std::span(entries)), timeout_);
    });
    if (cause) call.refusal = &*cause;
    run_(call);
    return entries;
  }

  // Like gather(), for strings of any length.
  std::vector<std::string> gather_texts(FunctionRef<std::string()> body) const {
    std::string own;
    const std::vector<size_t> lengths = gather([&] { return (own = body()).size(); });
    const size_t longest = std::ranges::max(lengths);
    own.resize(longest);
    std::string all(longest * size_, '\0');
    run_(make_all_gather(collective_, std::as_bytes(std::span(own)),
                         std::as_writable_bytes(std::span(all)), timeout_));
    std::vector<std::string> texts;
    texts.reserve(size_);
    for (int rank = 0; rank < size_; ++rank)
      texts.push_back(all.substr(rank * longest, lengths[rank]));
    return texts;
  }

  // Like gather(), for a `body` that returns nothing.
  template <class Body>
  void together(const Body& body) const {
    gather([&] {
      body();
      return char{};
    });
  }

  // Polls `is_done` on all ranks until it is true on all. Each poll is a step, so if one rank's
  // part of the work fails and leaves the other parts hanging, every rank still gets that rank's
  // error.
  void until(std::string_view work, FunctionRef<bool()> is_done) const {
    WaitDeadline deadline(timeout_);
    const auto ask = [&] {
      if (is_done()) return 1;
      if (!deadline.has_expired()) return 0;
      throw Error(Code::timeout,
                  fmt::format("{} took more than {}", work, format_duration(timeout_)));
    };
    for (Backoff backoff; std::ranges::count(gather(ask), 0) != 0;) backoff.pause();
  }

  // Throws `mismatch` on all ranks unless all give the same value.
  void require_equal(uint64_t value, FunctionRef<std::string(uint64_t)> says) const {
    const std::vector<uint64_t> values = gather([&] { return value; });
    const auto value_of = [&](int rank) { return values[rank]; };
    if (values_differ(value_of, size_))
      throw mismatch_with_majority(value_of, size_, prefix(), says);
  }

  // The first step of a symmetric allocation: throws on all ranks if any rank has a `refusal`, or
  // if the ranks ask for different arrays.
  void require_same_array(size_t count, DType dtype, const Error* refusal) const {
    const std::vector<ArrayRequest> requests = gather([&] {
      if (refusal != nullptr) throw Error(*refusal);
      return ArrayRequest{count, static_cast<uint64_t>(dtype)};
    });
    internal::require_same_array([&](int rank) { return requests[rank]; }, size_, prefix());
  }

 private:
  std::string prefix() const { return std::string(shape_of(collective_).name) + ": "; }

  Collective collective_;
  int rank_;
  int size_;
  Millis timeout_;
  std::function<void(const Call&)> run_;
};

}  // namespace unisono::internal
