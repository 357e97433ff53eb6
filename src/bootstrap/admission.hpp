// How newcomers and a running group find each other, through a store that has only set and get.
//
// 1. A newcomer writes a random name, and the job rank that it wants, to the request key, whenever
// it finds that key empty.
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
  Admission(Store& store, int at_least) : store_(store), at_least_(at_least) {}

  const Token& id() const { return id_; }
  // The job rank that each newcomer who has accepted wants, or -1.
  std::vector<int> wishes() const;

  // Takes the next steps. Returns whether there are enough newcomers, and no request is left.
  bool poll();
  // Invites those who have accepted. The first gets `invitation.rank`, and so on.
  void invite(Invitation invitation);

 private:
  void offer_to(const std::string& newcomer);

  Store& store_;
  int at_least_;
  Token id_ = random_token();
  std::vector<std::pair<std::string, Deadline>> offered_;
  std::vector<std::string> accepted_;
  bool has_kept_waiting_ = false;  // those who have accepted, and who may have gone since
};

// The newcomer's side. `wish` is the job rank that it wants, or -1.
Invitation await_invitation(Store& store, int wish, const Options& options);

// `unisono run` must know whether the rank that it has restarted is still waiting to join. While it
// is, this key of the job's store holds its UNISONO_RESTARTS.
std::string waiting_key(int rank);

}  // namespace unisono::internal
