// Rank 0's side of the handshake.
#include <algorithm>
#include <list>
#include <vector>

#include <fmt/format.h>

#include "base/socket.hpp"
#include "local/backend.hpp"
#include "local/handshake.hpp"

namespace unisono::internal {
namespace {

// After a fault that may mean some ranks never call, how long to stay and tell those that do.
constexpr Millis kShortStay{2000};

// Callers beyond this wait in the listener's queue, which costs us no descriptors.
constexpr size_t kMostCallers = 2 * kMostStrangers;

class Leader {
 public:
  Leader(Attempt& attempt, const Invitation& invitation)
      : attempt_(attempt),
        invitation_(invitation),
        listener_(listen_at(invitation.name)),
        progress_(attempt.size, Progress::absent) {
    progress_[0] = Progress::finished;
  }

  std::unique_ptr<LocalBackend> run(FunctionRef<void()> announce, FunctionRef<void()> watch) {
    const auto cause = attempt_.refusal ? attempt_.refusal : caught([&] {
      const auto segment = Segment::create(Blueprint::for_ranks(attempt_.size), Sharing::processes);
      backend_ = std::make_unique<LocalBackend>(segment, 0, attempt_.options);
    });
    if (cause) fail(blame("connect", 0, *cause));
    announce();

    const auto gave_up = caught([&] {
      while (!unfinished().empty() && !(stay_ && stay_->expired())) {
        serve();
        watch_the_seated();
        attempt_.check([&] { return Absence{"connect", unfinished()}; });
        if (!unfinished().empty()) watch();
      }
    });
    if (gave_up) fail(*gave_up);
    if (failure_) throw Error(*failure_);
    listener_ = {};  // first, so that a rank's next connect cannot reach this one
    backend_->start();
    return std::move(backend_);
  }

 private:
  enum class Progress : uint8_t { absent, welcomed, finished };

  struct Caller {
    Fd socket;
    std::optional<int> rank = {};
  };

  std::vector<int> unfinished() const {
    std::vector<int> ranks;
    for (int rank = 0; rank < attempt_.size; ++rank) {
      if (progress_[rank] != Progress::finished) ranks.push_back(rank);
    }
    return ranks;
  }

  void fail(const Error& error) {
    if (failure_) return;
    if (backend_) backend_->fail(error);
    failure_ = backend_ ? backend_->member().failure() : error;
    const Code code = failure_->code();
    if (code == Code::timeout || code == Code::aborted) stay_.emplace(Millis(0));
    if (code == Code::mismatch || code == Code::peer_lost) stay_.emplace(kShortStay);
  }

  void watch_the_seated() {
    if (!backend_ || failure_ || unfinished().empty()) return;
    Member& member = backend_->member();
    member.sweep_in_turn();
    const std::vector<int> dead = member.ranks_that_are(Presence::dead);
    if (!dead.empty()) member.fail(member.loss("connect", dead));
    if (member.failed()) fail(member.failure());
  }

  void serve() {
    std::vector<pollfd> watched;
    for (const Caller& caller : callers_) watched.push_back({caller.socket.get(), POLLIN, 0});
    const bool has_room = callers_.size() < kMostCallers;
    if (has_room) watched.push_back({listener_.get(), POLLIN, 0});
    if (!poll_for(watched, kSetUpNap)) return;

    callers_.remove_if(
        [&](Caller& caller) { return caller.rank ? debrief(caller) : greet(caller); });
    Fd socket = has_room ? accept_own_user(listener_) : Fd();
    if (!socket) return;
    const auto is_stranger = [](const Caller& caller) { return !caller.rank; };
    if (std::cmp_greater_equal(std::ranges::count_if(callers_, is_stranger), kMostStrangers)) {
      callers_.erase(std::ranges::find_if(callers_, is_stranger));
    }
    callers_.push_back({std::move(socket)});
  }

  // These two return whether we are done with the caller.
  bool greet(Caller& caller) {
    Hello hello{};
    const Reception reception = receive_message(caller.socket, hello);
    if (reception == Reception::nothing_yet) return false;
    if (reception == Reception::broken || !same_secret(hello.secret, invitation_.secret)) {
      return true;
    }
    const bool known = hello.rank >= 0 && hello.rank < attempt_.size;
    const bool repeated = known && progress_[hello.rank] != Progress::absent;
    // A rank that has heard of the failure and is trying again must wait for our next try.
    if (repeated && failure_) return true;
    if (auto fault = find_fault(hello, known, repeated)) fail(*fault);

    if (failure_) {
      send_message(caller.socket, Welcome{{1, PackedError(*failure_)}});
      if (known && !repeated) progress_[hello.rank] = Progress::finished;
      return true;
    }
    const Segment& segment = backend_->member().segment();
    send_message(caller.socket, Welcome{{}, segment.blueprint()}, segment.memory());
    progress_[hello.rank] = Progress::welcomed;
    caller.rank = hello.rank;
    return false;
  }

  bool debrief(const Caller& caller) {
    Report report;
    const Reception reception = receive_message(caller.socket, report);
    if (reception == Reception::nothing_yet) return false;
    const int rank = caller.rank.value_or(0);
    if (reception == Reception::broken) {
      fail({Code::peer_lost, fmt::format("connect: rank {} died or gave up", rank), {rank}});
    } else if (report.failed != 0) {
      fail(report.error.unpack());
    }
    progress_[rank] = Progress::finished;
    return true;
  }

  std::optional<Error> find_fault(const Hello& hello, bool known, bool repeated) const {
    const auto mismatch = [&](const std::string& text) {
      return Error(Code::mismatch, fmt::format("connect: rank {} {}", hello.rank, text),
                   {hello.rank});
    };
    if (hello.version != kProtocolVersion) return mismatch("runs another version of Unisono");
    if (hello.size != attempt_.size || !known) {
      return mismatch(fmt::format("passed size {}, rank 0 passed {}", hello.size, attempt_.size));
    }
    if (repeated) return mismatch("connected twice. Each rank needs a number of its own");
    return std::nullopt;
  }

  Attempt& attempt_;
  Invitation invitation_;
  std::unique_ptr<LocalBackend> backend_;
  Fd listener_;
  std::list<Caller> callers_;
  std::vector<Progress> progress_;
  std::optional<Error> failure_;
  std::optional<Deadline> stay_;
};

}  // namespace

std::unique_ptr<LocalBackend> lead_group(Attempt& attempt, const Invitation& invitation,
                                         FunctionRef<void()> announce, FunctionRef<void()> watch) {
  return Leader(attempt, invitation).run(announce, watch);
}

}  // namespace unisono::internal
