// The keys and values of the admission protocol, and its two sides.
#include "elastic/admission.hpp"

#include <thread>

#include "core/errors.hpp"
#include "core/text.hpp"
#include "core/wait.hpp"
#include "net/wire.hpp"
#include "shm/layout.hpp"

namespace unisono::internal {
namespace {

// A newcomer of another version asks under other keys, and is never seen.
std::string join_key(std::string_view rest) {
  return fmt::format("unisono/join/{}/{}", kProtocolVersion, rest);
}

std::string slot_key(size_t slot) { return join_key(fmt::format("slot/{}", slot)); }

std::string message_key(const JoinWish& newcomer) {
  return join_key(fmt::format("{}/{}", to_hex(newcomer.name), newcomer.next));
}

constexpr Millis kTimeToStore{1000};
constexpr Millis kTimeToAccept{1000};
constexpr size_t kFewestSlots = 8;
constexpr size_t kMostSlots = 4096;

std::string read_now(Store& store, const std::string& key) {
  return store.get(key, Millis(0)).value_or("");
}

size_t count_slots(Store& store) {
  const std::string text = read_now(store, join_key("slots"));
  return std::clamp(text.size() == sizeof(size_t) ? decode<size_t>(text) : 0, kFewestSlots,
                    kMostSlots);
}

std::string offer_of(const JobKey& key, const JoinWish& newcomer) {
  return encode(key.vouch_for("offer\n" + message_key(newcomer)));
}

std::string acceptance_of(const JobKey& key, const JoinWish& newcomer) {
  return encode(key.vouch_for("accept\n" + message_key(newcomer)));
}

class Newcomer {
 public:
  Newcomer(Store& store, int wish) : store_(store), own_{random_token(), wish, 0} {}

  // Waits a little for the next message, and acts on it.
  std::optional<Invitation> step() {
    if (next_request_.expired()) ask();
    const Deadline wait(next_request_.left(kLongestPause));
    const std::optional<std::string> message =
        store_.get(message_key(own_), wait.left(kLongestPause));
    if (!message) {
      // A store of the user's own may not wait.
      std::this_thread::sleep_for(wait.left(Millis(2)));
      return std::nullopt;
    }
    const std::vector<std::string> parts = unbundle(*message);
    if (parts.size() > 2) {
      return Invitation{decode<Token>(parts[0]), decode<int>(parts[1]), decode_all<int>(parts[2]),
                        parts.at(3), parts.at(4)};
    }
    if (read_now(store_, slot_) == request_) store_.set(slot_, "", kTimeToStore);
    store_.set(message_key(own_) + "/answer", acceptance_of(key_, own_), kTimeToStore);
    if (parts.at(0) != offer_of(key_, own_)) {
      reject("join: {}", describe_denial("this host, " + name_this_host() + ",",
                                         "the group's host, " + quote(parts.at(1), 64) + ","));
    }
    ++own_.next;
    next_request_ = Deadline(2 * kTimeToAccept);
    return std::nullopt;
  }

 private:
  static constexpr Millis kLongestPause{100};

  // The request stands until rank 0 takes it, or another newcomer overwrites it.
  void ask() {
    if (request_ != encode(own_) || read_now(store_, slot_) != request_) {
      if (!slot_.empty() && !read_now(store_, message_key(own_)).empty()) return;
      slot_ = slot_key(public_id(random_token()) % count_slots(store_));
      store_.set(slot_, request_ = encode(own_), kTimeToStore);
    }
    store_.set(join_key("flag"), "raised", kTimeToStore);
    next_request_ = Deadline(pause_ = std::min(2 * pause_, kLongestPause));
  }

  Store& store_;
  JobKey key_ = JobKey::of(store_);
  JoinWish own_;
  std::string slot_;
  std::string request_;  // as it was written there
  Millis pause_{10};
  Deadline next_request_{Millis(0)};
};

}  // namespace

std::string waiting_key(int rank) { return fmt::format("unisono/run/waiting/{}", rank); }

std::vector<int> Admission::wishes() const {
  std::vector<int> ranks;
  ranks.reserve(accepted_.size());
  for (const auto& [name, newcomer] : accepted_) ranks.push_back(std::max(newcomer.job_rank, -1));
  return ranks;
}

void Admission::offer_to(const JoinWish& newcomer) {
  store_.set(message_key(newcomer), bundle({offer_of(key_, newcomer), name_this_host()}),
             kTimeToStore);
  offered_.try_emplace(newcomer.name, newcomer, Deadline(kTimeToAccept));
}

void Admission::take_requests() {
  store_.set(join_key("flag"), "", kTimeToStore);
  const size_t slots = count_slots(store_);
  size_t requests = 0;
  for (size_t slot = 0; slot < slots; ++slot) {
    const std::string request = read_now(store_, slot_key(slot));
    if (request.size() != sizeof(JoinWish)) continue;
    const auto newcomer = decode<JoinWish>(request);
    if (!accepted_.contains(newcomer.name) && !offered_.contains(newcomer.name)) offer_to(newcomer);
    store_.set(slot_key(slot), "", kTimeToStore);
    ++requests;
  }
  if (2 * requests > slots)
    store_.set(join_key("slots"), encode(std::max<size_t>(4 * slots, 2UL * at_least_)),
               kTimeToStore);
}

bool Admission::poll() {
  const bool has_requests = !read_now(store_, join_key("flag")).empty();
  const size_t known = accepted_.size() + offered_.size();
  if (has_requests) take_requests();
  const bool has_found_more = accepted_.size() + offered_.size() > known;
  std::erase_if(offered_, [&](const auto& entry) {
    JoinWish newcomer = entry.second.first;
    const std::string answer = read_now(store_, message_key(newcomer) + "/answer");
    if (answer.empty()) return entry.second.second.expired();
    const bool has_key = answer == acceptance_of(key_, newcomer);
    ++newcomer.next;
    if (has_key) accepted_.emplace(newcomer.name, newcomer);
    return true;
  });
  if (std::ssize(accepted_) < at_least_) {
    has_kept_waiting_ |= !accepted_.empty() && offered_.empty();
    return false;
  }
  if (has_found_more || !offered_.empty()) return false;
  if (!std::exchange(has_kept_waiting_, false)) return true;
  for (const auto& [name, newcomer] : std::exchange(accepted_, {})) offer_to(newcomer);
  return false;
}

void Admission::invite(Invitation invitation) {
  for (const auto& [name, newcomer] : accepted_) {
    store_.set(message_key(newcomer),
               bundle({encode(id_), encode(invitation.rank++), encode_all(invitation.job_ranks),
                       invitation.name, invitation.backend}),
               kTimeToStore);
  }
}

Invitation await_invitation(Store& store, int wish, const Options& options) {
  Newcomer newcomer(store, wish);
  std::optional<Error> trouble;
  const auto describe = [&] {
    return Absence{"join", {}, trouble ? trouble->what() : "", "a group to call grow()"};
  };
  for (SupervisedWait wait(kNewcomer, options.timeout, options);; wait.check(describe)) {
    std::optional<Invitation> invitation;
    trouble = caught([&] { invitation = newcomer.step(); });
    if (invitation) return *invitation;
    if (!trouble) continue;
    if (trouble->code() != Code::timeout) throw Error(*trouble);
    wait.deadline().expect_gap(kTimeToStore);
    std::this_thread::sleep_for(Millis(4));
  }
}

}  // namespace unisono::internal
