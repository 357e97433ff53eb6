// The backend for one host: threads, processes, or a mix.
#pragma once

#include <atomic>
#include <memory>
#include <vector>

#include "core/backend.hpp"
#include "shm/mailbox.hpp"
#include "shm/member.hpp"
#include "shm/symmetric/window.hpp"
#include "shm/team.hpp"

namespace unisono::internal {

class LocalBackend final : public Backend {
 public:
  // Takes the rank's seat. All that can fail in set-up happens here.
  LocalBackend(std::shared_ptr<Segment> segment, int rank, const Options& options);

  // Once every rank has taken its seat.
  void start() noexcept {
    member_.seal();
    member_.inspect_peers();
  }

  Member& member() { return member_; }
  Team& team() { return team_; }

  int rank() const override { return member_.local_rank(); }
  int size() const override { return member_.local_size(); }

  void run(const Call& call) override;
  std::unique_ptr<Backend> split(int color, int key, const Options& options,
                                 const Error* refusal) override;
  ShrinkResult shrink(const Options& options) override;

  OneSided& one_sided() override { return window_; }

  void post(std::span<const Transfer> transfers, Millis timeout, Completion& completion) override {
    mailbox_.post(transfers, timeout, completion);
  }
  void progress(FunctionRef<bool()> done) override { mailbox_.progress(done); }

  void fail(const Error& error) override { member_.fail(error); }
  std::optional<Error> health() override;
  GroupStatus status() override;
  std::optional<Error> failure() override {
    return member_.failed() ? std::optional(member_.failure()) : std::nullopt;
  }
  void publish(StreamProgress own) override;
  std::optional<StreamProgress> progress_of(int rank) override;
  Algorithm last_algorithm() const override { return team_.last_algorithm(); }
  std::string describe() const override;

 private:
  Member member_;
  Team team_;
  Window window_{team_};
  Mailbox mailbox_;
};

// A whole group of threads, in rank order.
std::vector<std::unique_ptr<Backend>> make_thread_group(const SegmentSpec& spec,
                                                        const Options& options);

}  // namespace unisono::internal
