// How newcomers and a running group find each other, through a store that has only set and get.
//
// 1. A newcomer writes a random name, and the job rank that it wants, to a random one of some
//    slots. Then it raises a flag.
// 2. The group's rank 0 lowers the flag, writes an offer to the name in each slot, and empties the
//    slots. If many were full, it adds more. So it takes a crowd in a few passes.
// 3. The newcomer accepts. That shows it to be alive, since a request may be a dead process's. Both
//    the offer and the answer show that their senders have the job's key.
// 4. Once it has enough newcomers, rank 0 sends each an Invitation.
//
// A request that is overwritten, or an offer that leads nowhere, only makes the newcomer ask again.
// Each message to a newcomer has a key of its own, so that the newcomer can wait for it in the
// store.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include <unisono/options.hpp>
#include <unisono/store.hpp>

#include "bootstrap/job_key.hpp"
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

// What a newcomer writes to its slot.
struct JoinWish {
  Token name;
  int32_t job_rank;  // or -1 for any
  uint32_t next;     // the number of the message that it waits for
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
  void take_requests();
  void offer_to(const JoinWish& newcomer);

  Store& store_;
  JobKey key_ = JobKey::of(store_);
  int at_least_;
  Token id_ = random_token();
  std::map<Token, std::pair<JoinWish, Deadline>> offered_;  // by name
  std::map<Token, JoinWish> accepted_;
  bool has_kept_waiting_ = false;  // those who have accepted, and who may have gone since
};

// The newcomer's side. `wish` is the job rank that it wants, or -1.
Invitation await_invitation(Store& store, int wish, const Options& options);

// `unisono run` must know whether the rank that it has restarted is still waiting to join. While it
// is, this key of the job's store holds its UNISONO_RESTARTS.
std::string waiting_key(int rank);

}  // namespace unisono::internal
