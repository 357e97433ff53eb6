// The job's key, and the keys that a set-up derives from it.
//
// The key is the first of these that exists: UNISONO_TOKEN; a random one that came by a way that
// only the job can read; or the user's key file. So whoever can read and write a store that the job
// does not have to itself, such as PyTorch's, learns nothing that lets it in.
#pragma once

#include <string>

#include <unisono/clique.hpp>
#include <unisono/store.hpp>

#include "net/connection.hpp"

namespace unisono::internal {

// On one node, `unisono run` makes up a UNISONO_TOKEN for its store, and repeats it here.
constexpr const char* kRunTokenVariable = "UNISONO_RUN_TOKEN";

// The UNISONO_TOKEN that the user has set, or the empty text.
std::string user_token();

// The token of a TCP store: user_token(), or else the text of the user's key file. For the store of
// `unisono run`, it is the one that the launcher has made up, if any.
std::string store_token(bool is_of_run = false);

class JobKey {
 public:
  // For a root whose id comes through `store`.
  static JobKey of(const Store& store);
  // For ranks that have been handed `id`, and that may also share `store`.
  static JobKey of(const CliqueId& id, const Store* store = nullptr);

  // For the Unix socket of the root with this id. The kernel vouches for the user there, so a job
  // on one host needs no key file.
  Credentials on_host(const CliqueId& root) const;
  // For its TCP socket. The key covers the root's addresses, so an id that a stranger has rewritten
  // leads nowhere.
  Credentials across_hosts(const CliqueId& root) const;
  // For the connections of the group that the root forms.
  Token for_group(const CliqueId& root, const Token& set_up) const;

  // Shows that the sender of `text` has the key, or that neither side can get at a key file.
  Token vouch_for(std::string_view text) const;

 private:
  JobKey(std::string known, bool needs_key_file)
      : known_(std::move(known)), needs_key_file_(needs_key_file) {}

  std::string whole() const;

  std::string known_;
  bool needs_key_file_;
};

}  // namespace unisono::internal
