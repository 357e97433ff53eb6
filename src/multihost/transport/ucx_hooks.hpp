// Adapts UCX to Unisono's workers, and leaves it as it is for any other user in the process.
//
// UCX has no setting for four things that a rank needs:
//
// - Its TCP transport listens on the first address of a device, and the job may use another.
// - When it runs out of descriptors, it fails the endpoint as if the peer had died. If that happens
//   in accept(), it also closes its listener, and may later abort.
// - It can abort when it has no memory for a message.
// - It gives the reason for a failure only in its log, whose level is the whole process's.
//
// So Unisono adds a log handler, and redirects libucs's calls of getifaddrs, socket, listen and
// accept, and the allocation of memory pools. These hooks act only on a thread that is inside a
// UcxScope, and on the listeners that were opened inside one.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <optional>

#include "core/errors.hpp"
#include "net/interface.hpp"
#include "os/library.hpp"

namespace unisono::internal {

class Spares;

// What the hooks know of one worker. It must be owned by a shared_ptr. Thread-safe.
class UcxMonitor : public std::enable_shared_from_this<UcxMonitor> {
 public:
  explicit UcxMonitor(Interface interface);

  const Interface& interface() const { return interface_; }
  Spares& spares() const { return *spares_; }

  // Records that the process has run out of descriptors or memory, as an errno value. Only the
  // first shortage is kept.
  void note_shortage(int number) noexcept;
  // Call this when UCX has failed, perhaps for a shortage that no hook has seen. Draws on the
  // spares if no descriptor is free. Returns whether there is a shortage, and so a reason to try
  // again.
  bool make_room();
  bool is_short() const { return shortage_ != 0; }
  // Requires is_short().
  Error shortage() const;

  // Keeps the first error that UCX logs, since later ones are its consequences.
  void note_error(std::string_view line);
  std::string logged_error() const;
  // Forgets the errors and shortages from which UCX has recovered.
  void clear();

  void note_listener() { has_listener_ = true; }
  bool has_listener() const { return has_listener_; }

 private:
  Interface interface_;
  std::shared_ptr<Spares> spares_;
  std::atomic<int> shortage_{0};
  std::atomic<bool> has_listener_{false};
  mutable std::mutex mutex_;
  std::string logged_error_;
};

// Marks the calls to UCX that this thread makes for `monitor`'s worker.
class UcxScope {
 public:
  explicit UcxScope(UcxMonitor& monitor);
  UcxScope(const UcxScope&) = delete;
  UcxScope& operator=(const UcxScope&) = delete;
  ~UcxScope();

  // The monitor of this thread's innermost scope, or null.
  static UcxMonitor* current();

 private:
  UcxMonitor* outer_;
};

// Call this once. With `keep_log`, UCX prints its messages about Unisono's workers too. Returns
// false if libucs's calls could not be redirected.
bool install_ucx_hooks(const Library& library, bool keep_log);

}  // namespace unisono::internal
