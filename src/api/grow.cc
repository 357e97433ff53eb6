// Communicator::grow and join. Once rank 0 has invited the newcomers, all connect as any group
// does. The members' own part is a series of steps on the old communicator.
//
// If a rank is lost in the last of those, some members may go on in the new group and some in the
// old. Each of them stays in the electorate of the group that it turns away from, so only one of
// the two can win a shrink. A newcomer counts only once it knows that all members have chosen its
// group.
#include <set>

#include <unisono/connect.hpp>

#include "api/access.hpp"
#include "api/creation.hpp"
#include "api/options.hpp"
#include "bootstrap/launcher.hpp"
#include "bootstrap/rendezvous.hpp"
#include "core/scope_exit.hpp"
#include "core/steps.hpp"
#include "elastic/admission.hpp"
#include "net/wire.hpp"

namespace unisono {
namespace internal {
namespace {

// The newcomers answered a moment ago, so one that takes longer than this has died. The members
// should not be held up for their whole time-out.
Millis time_to_form(const Options& options) {
  return std::min<Millis>(options.timeout, std::chrono::seconds(30));
}

// The set-up gives up once `is_futile()` is true.
Communicator form_grown(const std::shared_ptr<Store>& store, const Invitation& invitation,
                        Options options, const std::function<bool()>& is_futile) {
  options.name = invitation.name;
  options.job_ranks = invitation.job_ranks;
  options.backend = invitation.backend;
  Attempt attempt =
      start_attempt(invitation.rank, static_cast<int>(options.job_ranks.size()), options);
  Options watchful = attempt.options;
  watchful.interrupted = [&] { return is_futile() || is_interrupted(options); };
  attempt.wait = SupervisedWait(invitation.rank, time_to_form(options), watchful);
  const std::string prefix = fmt::format("unisono/grow/{}/", to_hex(invitation.id));
  std::unique_ptr<Backend> host =
      connect_through_store(*prefixed_store(store, prefix), JobKey::of(*store), attempt);
  return Access::communicator(
      build(find_backend(registry(), invitation.backend), std::move(host), options),
      attempt.options);
}

// One rank may give up on a set-up long before another does.
Steps steps_after_forming(Backend& backend, const Options& options) {
  const Millis slack = time_to_form(options);
  return {backend, std::min(options.timeout, Millis::max() - slack) + slack, Collective::grow};
}

// Returns once every member has chosen the new group.
void confirm(const Communicator& grown, const Options& options) {
  steps_after_forming(Access::engine(grown).backend(), options).together([] {});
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

// The rank of this process in its job, if `unisono run` has restarted it, and otherwise -1.
int restarted_rank() {
  const bool is_restarted = environment_variable("UNISONO_RESTARTS").value_or("0") != "0";
  const std::optional<Launch> launch = is_restarted ? detect_launch() : std::nullopt;
  return launch ? launch->rank : -1;
}

class Growth {
 public:
  Growth(Engine& engine, int at_least, std::shared_ptr<Store> store)
      : engine_(engine),
        backend_(engine.backend()),
        options_(engine.options()),
        at_least_(at_least),
        store_(std::move(store)) {}

  Communicator run() {
    const Roll roll = wait_for_newcomers();
    if (roll.newcomers == 0) return {};
    const std::string wishes =
        Steps(backend_, options_.timeout, Collective::grow).gather_texts([&] {
          return admission_ ? encode_all(admission_->wishes()) : "";
        })[0];
    const Invitation invitation = invitation_for(backend_.rank(), roll.id, decode_all<int>(wishes));
    Communicator grown;
    const std::optional<Error> cause = caught([&] {
      grown = form_grown(store_, invitation, options_,
                         [&] { return backend_.health().check().has_value(); });
    });

    const Steps steps = steps_after_forming(backend_, options_);
    std::vector<int> failed;
    if (const auto loss = caught([&] { failed = steps.gather([&] { return cause ? 1 : 0; }); })) {
      if (grown) Access::engine(grown).backend().health().announce(Commitment::moved_on);
      throw Error(*loss);
    }
    const auto first = std::ranges::find(failed, 1) - failed.begin();
    if (first == backend_.size()) {
      backend_.health().announce(Commitment::moved_on);
      if (!caught([&] { confirm(grown, options_); }))
        backend_.health().announce(Commitment::member);
      return grown;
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
    if (store_) return;
    if (!engine_.job_store) engine_.job_store = open_job_store();
    store_ = engine_.job_store;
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

  Engine& engine_;
  Backend& backend_;
  const Options& options_;
  int at_least_;
  std::shared_ptr<Store> store_;
  std::optional<Admission> admission_;  // on rank 0
};

}  // namespace
}  // namespace internal

Communicator Communicator::grow(int at_least, std::shared_ptr<Store> store) {
  internal::Engine& parent = engine();
  return parent.in_turn([&] { return internal::Growth(parent, at_least, std::move(store)).run(); });
}

// NOLINTNEXTLINE(performance-unnecessary-value-param): as connect() takes it
Communicator abi3::join(std::shared_ptr<Store> store, const Options& options) {
  using namespace internal;
  if (!store) reject("join: the store is null");
  Options resolved;
  if (const std::optional<Error> cause = resolve_options(options, resolved)) throw Error(*cause);
  const int wish =
      options.job_ranks.size() == 1 ? std::max(options.job_ranks[0], -1) : restarted_rank();
  Communicator grown =
      form_grown(store, await_invitation(*store, wish, resolved), resolved, [] { return false; });
  confirm(grown, resolved);
  return grown;
}

Communicator abi3::join(const Options& options) {
  using namespace internal;
  const std::shared_ptr<Store> store = open_job_store();
  const auto tell_launcher = [&, rank = restarted_rank()](const std::string& value) {
    if (rank >= 0) caught([&] { store->set(waiting_key(rank), value, std::chrono::seconds(1)); });
  };
  tell_launcher(environment_variable("UNISONO_RESTARTS").value_or(""));
  const ScopeExit afterwards([&] { tell_launcher(""); });
  return join(store, options);
}

}  // namespace unisono
