// The members' steps of a grow: the roll call, and the choice between the old group and the new.
#include "elastic/grow.hpp"

#include <set>

#include "core/backoff.hpp"
#include "core/naming.hpp"
#include "core/steps.hpp"
#include "core/text.hpp"
#include "core/wait.hpp"
#include "net/wire.hpp"

namespace unisono::internal {
namespace {

// One rank may give up on a set-up long before another does.
Steps steps_after_forming(Backend& backend, const Options& options) {
  const Millis slack = time_to_form(options);
  return {backend, std::min(options.timeout, Millis::max() - slack) + slack, Collective::grow};
}

// A newcomer gets the number that it wishes for if that is free, and otherwise the least that is.
std::vector<int> job_ranks_with(const Options& options, int size, std::vector<int> wishes) {
  std::vector<int> ranks(size);
  for (int rank = 0; rank < size; ++rank) ranks[rank] = job_rank_of(options, rank);
  std::set<int> taken(ranks.begin(), ranks.end());
  for (int& wish : wishes) {
    if (!taken.insert(wish).second) wish = -1;
  }
  int least = 0;
  for (const int wish : wishes) {
    while (wish < 0 && !taken.insert(least).second) ++least;
    ranks.push_back(wish < 0 ? least : wish);
  }
  return ranks;
}

class Growth {
 public:
  Growth(Backend& backend, const Options& options, int at_least, FunctionRef<Store&()> open_store)
      : backend_(backend), options_(options), at_least_(at_least), open_store_(open_store) {}

  void run(FunctionRef<Backend&(const Invitation&)> form) {
    const Roll roll = wait_for_newcomers();
    if (roll.newcomers == 0) return;
    const std::string wishes =
        Steps(backend_, options_.timeout, Collective::grow).gather_texts([&] {
          return admission_ ? encode_all(admission_->wishes()) : "";
        })[0];
    const Invitation invitation = invitation_for(backend_.rank(), roll.id, decode_all<int>(wishes));
    Backend* grown = nullptr;
    const std::optional<Error> cause = caught([&] { grown = &form(invitation); });

    const Steps steps = steps_after_forming(backend_, options_);
    std::vector<int> failed;
    if (const auto loss = caught([&] { failed = steps.gather([&] { return cause ? 1 : 0; }); })) {
      if (grown != nullptr) grown->health().announce(Commitment::moved_on);
      throw Error(*loss);
    }
    const auto first = std::ranges::find(failed, 1) - failed.begin();
    if (first == backend_.size()) {
      backend_.health().announce(Commitment::moved_on);
      if (!caught([&] { confirm_growth(*grown, options_); }))
        backend_.health().announce(Commitment::member);
      return;
    }
    const Error error =
        steps.gather([&] { return cause ? PackedError(*cause) : PackedError(); })[first].unpack();
    throw Error(error.code(), fmt::format("grow: the new group did not form: {}", error.what()),
                {error.ranks().begin(), error.ranks().end()});
  }

 private:
  // What rank 0 has found so far.
  struct Roll {
    enum class State { open, closed, expired };

    Token id = {};
    int newcomers = 0;
    State state = State::open;
  };

  Invitation invitation_for(int rank, const Token& id, std::vector<int> wishes) const {
    return {id, rank, job_ranks_with(options_, backend_.size(), std::move(wishes)), options_.name,
            std::string(backend_.name())};
  }

  Roll wait_for_newcomers() {
    const Steps steps(backend_, options_.timeout, Collective::grow);
    WaitDeadline deadline(options_.timeout);
    for (Backoff backoff;;) {
      const Roll roll = steps.gather([&] {
        check_arguments();
        return backend_.rank() == 0 ? call_roll(deadline.has_expired()) : Roll();
      })[0];
      if (roll.state == Roll::State::closed) return roll;
      if (roll.state == Roll::State::expired) {
        throw Error(Code::timeout, fmt::format("grow: only {} of the newcomers came within {}",
                                               roll.newcomers, format_duration(options_.timeout)));
      }
      if (is_interrupted(options_)) backend_.health().fail(interruption(backend_.rank()));
      if (backend_.rank() == 0) backoff.pause(Millis(2));
    }
  }

  void check_arguments() {
    if (at_least_ < 0) reject("at_least is {}, and must not be negative", at_least_);
    if (backend_.name() == "nvshmem")
      throw Error(Code::unsupported, "NVSHMEM cannot take in ranks");
    store_ = &open_store_();
  }

  Roll call_roll(bool is_late) {
    if (!admission_) admission_.emplace(*store_, at_least_);
    const bool is_complete = admission_->poll();
    const std::vector<int> wishes = admission_->wishes();
    Roll roll{admission_->id(), static_cast<int>(wishes.size())};
    if (!is_complete && !is_late) return roll;
    roll.state = roll.newcomers < at_least_ ? Roll::State::expired : Roll::State::closed;
    if (roll.state == Roll::State::closed && roll.newcomers != 0) {
      check_rank_and_size(0, backend_.size() + roll.newcomers);
      admission_->invite(invitation_for(backend_.size(), roll.id, wishes));
    }
    return roll;
  }

  Backend& backend_;
  const Options& options_;
  int at_least_;
  FunctionRef<Store&()> open_store_;
  Store* store_ = nullptr;
  std::optional<Admission> admission_;  // on rank 0
};

}  // namespace

void take_in_newcomers(Backend& backend, const Options& options, int at_least,
                       FunctionRef<Store&()> open_store,
                       FunctionRef<Backend&(const Invitation&)> form) {
  Growth(backend, options, at_least, open_store).run(form);
}

void confirm_growth(Backend& grown, const Options& options) {
  steps_after_forming(grown, options).together([] {});
}

}  // namespace unisono::internal
