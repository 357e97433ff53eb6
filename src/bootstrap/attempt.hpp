// The arguments and the deadline of one rank's call to connect().
#pragma once

#include <optional>

#include "core/wait.hpp"

namespace unisono::internal {

// All waits of an attempt share one deadline, whose clock starts at construction.
struct Attempt {
  Attempt(int own_rank, int ranks, Options own_options, std::optional<Error> own_refusal = {})
      : rank(own_rank),
        size(ranks),
        options(std::move(own_options)),
        refusal(std::move(own_refusal)) {}
  Attempt(const Attempt&) = delete;
  Attempt& operator=(const Attempt&) = delete;

  int rank;
  int size;
  Options options;
  // Set if this rank cannot take part. It still joins, to tell the others why.
  std::optional<Error> refusal;
  SupervisedWait wait{rank, options.timeout, options};
};

}  // namespace unisono::internal
