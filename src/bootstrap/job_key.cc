// Finding the job's key, and making the user's key file.
#include "bootstrap/job_key.hpp"

#include <unistd.h>

#include "bootstrap/clique_id.hpp"
#include "core/backoff.hpp"
#include "core/scope_exit.hpp"
#include "core/text.hpp"
#include "net/wire.hpp"
#include "os/private_file.hpp"
#include "store/common.hpp"

namespace unisono::internal {
namespace {

std::string token_in_variable(const char* name) { return environment_variable(name).value_or(""); }

// Ranks on many hosts may all make the file at once. A link never replaces one that exists, on NFS
// either, so they all read the same.
std::string read_or_make_key_file() {
  const std::filesystem::path folder = home_folder() / ".config" / "unisono";
  const std::filesystem::path path = folder / "key";
  const Deadline deadline(Millis(5000));
  for (Backoff backoff; !deadline.expired(); backoff.pause()) {
    if (const std::optional<std::string> text =
            read_whole_file(path, Store::max_key_bytes, geteuid(), /*is_secret=*/true)) {
      if (trim(*text).empty()) reject("{} is empty", path.string());
      return std::string(trim(*text));
    }
    make_private_folder(folder);
    const auto draft = write_private_draft(folder, to_hex(random_token()) + '\n');
    const ScopeExit afterwards([&] { unlink(draft.c_str()); });
    if (link(draft.c_str(), path.c_str()) != 0 && errno != EEXIST)
      throw os_error("cannot create " + path.string());
  }
  throw Error(Code::system, fmt::format("{} exists, but cannot be read", path.string()));
}

std::string key_file() try { return read_or_make_key_file(); } catch (const Error& error) {
  throw Error(error.code(), fmt::format("a job that uses TCP needs a key: {}. Mend that, or set "
                                        "UNISONO_TOKEN to the same secret on all hosts",
                                        error.what()));
}

}  // namespace

std::string user_token() {
  const std::string token = token_in_variable("UNISONO_TOKEN");
  return token == token_in_variable(kRunTokenVariable) ? "" : token;
}

std::string store_token(bool is_of_run) {
  const std::string token = is_of_run ? token_in_variable("UNISONO_TOKEN") : user_token();
  return token.empty() ? key_file() : token;
}

JobKey JobKey::of(const Store& store) {
  std::string token = user_token();
  // A TCP store admits only the job, but what it holds crosses the network.
  const auto* tcp = dynamic_cast<const Addressed*>(&store);
  if (token.empty() && tcp != nullptr) token = tcp->token();
  return {token, token.empty() && !store.is_private()};
}

JobKey JobKey::of(const CliqueId& id, const Store* store) {
  if (store != nullptr && is_from_a_store(id)) return of(*store);
  return {user_token() + encode(token_in(id).secret), is_from_a_store(id)};
}

std::string JobKey::whole() const { return needs_key_file_ ? key_file() : known_; }

Credentials JobKey::on_host(const CliqueId& root) const {
  const JoinToken token = token_in(root);
  return {keyed_digest(known_, "host\n" + encode(token)), token.name};
}

Credentials JobKey::across_hosts(const CliqueId& root) const {
  return {keyed_digest(whole(), "root\n" + encode(root)), token_in(root).name};
}

Token JobKey::for_group(const CliqueId& root, const Token& set_up) const {
  return keyed_digest(whole(), "group\n" + encode(token_in(root)) + encode(set_up));
}

Token JobKey::vouch_for(std::string_view text) const {
  std::string key = known_;
  caught([&] { key = whole(); });
  return keyed_digest(key, std::string("vouch\n").append(text));
}

}  // namespace unisono::internal
