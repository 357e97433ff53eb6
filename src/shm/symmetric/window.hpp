// One-sided calls on one host, where a put or a get is a copy that is done when it returns.
#pragma once

#include "core/one_sided.hpp"
#include "shm/team.hpp"

namespace unisono::internal {

// For a rank on another host.
Error out_of_reach(int rank);

class Window final : public OneSided {
 public:
  explicit Window(Team& team) : team_(team), member_(team.member()) {}

  bool is_on_device() const override { return false; }
  std::unique_ptr<Allocation> allocate(size_t count, DType dtype, const Error* refusal) override;
  void put(Buffer remote, ConstBuffer local, const Signal* signal, int target, When when) override;
  void get(Buffer local, ConstBuffer remote, int source, When when) override;
  uint64_t wait_signal(const SignalWait& wait) override;
  void quiet(When when) override;

 private:
  int seat_within_reach(int rank) const;
  std::byte* locate(const char* call, const char* role, ConstBuffer own, int peer) const;
  uint64_t* signal_at(const char* call, const uint64_t* own, int peer) const;

  Team& team_;
  Member& member_;
};

}  // namespace unisono::internal
