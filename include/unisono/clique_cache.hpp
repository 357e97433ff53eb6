#pragma once

#include <memory>
#include <span>
#include <vector>

#include <unisono/clique.hpp>
#include <unisono/collectives.hpp>
#include <unisono/export.h>

namespace unisono::inline abi3 {

/// This process's communicators for one key. Thread-safe.
class UNISONO_API Clique {
 public:
  Clique(CliqueKey key, std::vector<Communicator> communicators)
      : key_(std::move(key)), communicators_(std::move(communicators)) {}

  const CliqueKey& key() const noexcept { return key_; }

  /// Throws `invalid_argument` unless `device` is a member that lives in this process.
  Communicator& communicator(DeviceId device);

  /// This process's communicators, in rank order.
  std::span<Communicator> communicators() noexcept { return communicators_; }

  /// The first error that the communicators' health() reports, if any.
  Health health() const;

 private:
  CliqueKey key_;
  std::vector<Communicator> communicators_;
};

/// Creates each clique once, when it is first asked for. Thread-safe.
class UNISONO_API CliqueCache {
 public:
  /// Creating a clique calls `clique_id` once, unless all members are in this process. If
  /// `clique_id` is null, Collectives::clique_id_callback is used. Throws `invalid_argument` for
  /// bad options.
  explicit CliqueCache(const Collectives& collectives = Collectives(), const Options& options = {},
                       CliqueIdCallback clique_id = nullptr);
  CliqueCache(const CliqueCache&) = delete;
  CliqueCache& operator=(const CliqueCache&) = delete;
  ~CliqueCache();

  /// The clique of `key`, created anew if the cache has none or the cached one has failed. Only the
  /// processes that hold a member take part; in any other process, this throws `invalid_argument`.
  ///
  /// Acquiring never waits for another process, so no order of acquiring can deadlock. The ranks
  /// connect in the background. A rank's first call waits until it has connected, and reports any
  /// error of set-up.
  std::shared_ptr<Clique> acquire(const CliqueKey& key);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace unisono::inline abi3
