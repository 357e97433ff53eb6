// One-sided calls on one host. A put or a get is a plain copy, and is complete when the call
// returns.
#pragma once

#include "core/one_sided.hpp"
#include "shm/team.hpp"

namespace unisono::internal {

class Window final : public OneSided {
 public:
  // `run_step` runs a collective on the whole communicator, which may span hosts.
  Window(Team& team, std::function<void(const Call&)> run_step)
      : team_(team), member_(team.member()), run_step_(std::move(run_step)) {}

  bool is_on_device() const override { return false; }
  std::unique_ptr<Allocation> allocate(size_t count, DType dtype, const Error* refusal) override;
  void put(Buffer remote, ConstBuffer local, const Signal* signal, int target, When when) override;
  void get(Buffer local, ConstBuffer remote, int source, When when) override;
  uint64_t wait_signal(const SignalWait& wait) override;
  void quiet(When when) override;

 private:
  int require_local(int rank) const;
  std::byte* locate(const char* call, const char* role, ConstBuffer own, int peer) const;
  uint64_t* signal_at(const char* call, const uint64_t* own, int peer) const;

  Team& team_;
  Member& member_;
  std::function<void(const Call&)> run_step_;
};

}  // namespace unisono::internal
