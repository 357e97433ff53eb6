#pragma once

#include <memory>
#include <span>
#include <vector>

#include <unisono/clique.hpp>
#include <unisono/collectives.hpp>
#include <unisono/export.h>

namespace unisono {

/// This process's communicators for one key. Thread-safe.
class UNISONO_API Clique {
 public:
  Clique(CliqueKey key, std::vector<Communicator> communicators)
      : key_(std::move(key)), communicators_(std::move(communicators)) {}

  const CliqueKey& key() const noexcept { return key_; }

  /// Throws `invalid_argument` unless `device` is a member that lives in this process.
  Communicator& communicator(DeviceId device);

  /// All of them, in rank order.
  std::span<Communicator> communicators() noexcept { return communicators_; }

  /// The first error that one of them has.
  Health health() const;

 private:
  CliqueKey key_;
  std::vector<Communicator> communicators_;
};

/// Creates each clique once, when it is first asked for. Thread-safe.
class UNISONO_API CliqueCache {
 public:
  /// Each creation calls `clique_id` once, unless all members are local. Without it, the default
  /// callback serves. Throws `invalid_argument` for bad options.
  explicit CliqueCache(const Collectives& collectives = Collectives(), const Options& options = {},
                       CliqueIdCallback clique_id = nullptr);
  CliqueCache(const CliqueCache&) = delete;
  CliqueCache& operator=(const CliqueCache&) = delete;
  ~CliqueCache();

  /// The clique of `key`, created anew if there is none or if it has failed. Only the processes
  /// that hold a member take part; for any other, this throws `invalid_argument`.
  ///
  /// It never waits for another process, so no order of acquiring can deadlock. The ranks connect
  /// in the background. Their first call waits for that, and reports any error of set-up.
  std::shared_ptr<Clique> acquire(const CliqueKey& key);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace unisono
