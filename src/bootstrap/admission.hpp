// How newcomers and a running group find each other, through a store that has only set and get.
//
// 1. A newcomer writes its random name to the request key, whenever it finds that key empty.
// 2. The group's rank 0 writes an offer to that name, and empties the key for the next newcomer.
// 3. The newcomer accepts. That shows it to be alive, since a request may be a dead process's.
// 4. Once it has enough newcomers, rank 0 replaces each offer with an Invitation.
//
// A request that is overwritten, or an offer that leads nowhere, only makes the newcomer ask again.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include <unisono/options.hpp>
#include <unisono/store.hpp>

#include "core/deadline.hpp"
#include "core/token.hpp"

namespace unisono::internal {

struct Invitation {
  Token id;  // of the set-up that forms the new group
  int rank;
  std::vector<int> job_ranks;  // of all its ranks
  std::string name;
  std::string backend;
};

// Rank 0's side. No method waits for a newcomer, since the group's other ranks wait meanwhile.
class Admission {
 public:
  explicit Admission(Store& store) : store_(store) {}

  const Token& id() const { return id_; }
  int accepted() const { return static_cast<int>(accepted_.size()); }

  // Takes the next steps. Returns whether all requests have been dealt with.
  bool poll();
  // Invites those who have accepted. The first gets `invitation.rank`, and so on.
  void invite(Invitation invitation);

 private:
  Store& store_;
  Token id_ = random_token();
  std::vector<std::pair<std::string, Deadline>> offered_;
  std::vector<std::string> accepted_;
};

// The newcomer's side.
Invitation await_invitation(Store& store, const Options& options);

}  // namespace unisono::internal
