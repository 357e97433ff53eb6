// How ranks that share only an JoinToken come to share a segment.
//
// Rank 0 listens. Each other rank calls and says Hello, is sent a Welcome with the memory, takes
// its seat, and answers with a Report. When all have, rank 0 stops listening and seals the segment.
// A fault on any rank reaches the seated ranks through the segment, and the rest in their Welcome.
#pragma once

#include <memory>
#include <optional>

#include "bootstrap/host_backend.hpp"
#include "core/wait.hpp"
#include "net/unix_socket.hpp"

namespace unisono::internal {

// One rank's try at joining a group. Its clock starts at construction.
struct Attempt {
  Attempt(int own_rank, int ranks, Options own_options)
      : rank(own_rank),
        size(ranks),
        options(std::move(own_options)),
        patience(rank, options.timeout, options.warn_after) {}

  // Throws `aborted` or `timeout` when it is time to give up.
  void check(FunctionRef<Absence()> describe) {
    if (is_interrupted(options)) throw interruption(rank);
    if (auto late = patience.check(describe)) throw Error(*late);
  }

  int rank;
  int size;
  Options options;
  Patience patience;

  // Set if this rank cannot take part. It still calls, to tell the others why.
  std::optional<Error> refusal;
};

// For rank 0. It calls `announce` once it is listening, and `watch` while it waits. If that throws,
// it gives up at once.
std::unique_ptr<LocalBackend> lead_group(Attempt& attempt, const JoinToken& token,
                                         FunctionRef<void()> announce, FunctionRef<void()> watch);

// For the others. `look_up` gives the latest token, if there is one. Nobody listens at a stale
// one, so it is asked again until somebody does.
std::unique_ptr<LocalBackend> join_group(Attempt& attempt,
                                         FunctionRef<std::optional<JoinToken>()> look_up);

// The Hello never changes, so that any two versions can tell that they differ.
struct Hello {
  Token secret;
  uint32_t version;
  int32_t rank;
  int32_t size;
};

struct Report {
  uint32_t failed = 0;
  PackedError error = {};
};

struct Welcome {
  Report report = {};
  SegmentSpec spec = {};
};

// How long a wait during set-up may go without looking at its deadline.
inline constexpr Millis kSetUpNap{10};

}  // namespace unisono::internal
