// The keys and values of the admission protocol, and its two sides.
#include "bootstrap/admission.hpp"

#include <thread>

#include "core/errors.hpp"
#include "core/text.hpp"
#include "core/wait.hpp"
#include "net/wire.hpp"
#include "shm/layout.hpp"

namespace unisono::internal {
namespace {

// A newcomer of another version asks under another key, and is never seen.
std::string join_key(std::string_view rest) {
  return fmt::format("unisono/join/{}/{}", kProtocolVersion, rest);
}

constexpr Millis kTimeToStore{1000};
constexpr Millis kTimeToAccept{1000};

std::string read_now(Store& store, const std::string& key) {
  return store.get(key, Millis(0)).value_or("");
}

}  // namespace

std::string waiting_key(int rank) { return fmt::format("unisono/run/waiting/{}", rank); }

std::vector<int> Admission::wishes() const {
  std::vector<int> ranks(accepted_.size());
  std::ranges::transform(accepted_, ranks.begin(), [](const std::string& newcomer) {
    return parse_int("a newcomer's rank", newcomer.substr(newcomer.find('/') + 1), -1, INT32_MAX);
  });
  return ranks;
}

void Admission::offer_to(const std::string& newcomer) {
  store_.set(join_key(newcomer + "/reply"), bundle({encode(id_)}), kTimeToStore);
  offered_.emplace_back(newcomer, Deadline(kTimeToAccept));
}

bool Admission::poll() {
  const std::string offer = bundle({encode(id_)});
  const std::string request = read_now(store_, join_key("request"));
  if (!request.empty()) {
    if (std::ranges::count(accepted_, request) == 0 &&
        std::ranges::count(offered_, request, &decltype(offered_)::value_type::first) == 0)
      offer_to(request);
    store_.set(join_key("request"), "", kTimeToStore);
  }
  std::erase_if(offered_, [&](const auto& each) {
    const bool accepts = read_now(store_, join_key(each.first + "/accepted")) == offer;
    if (accepts) accepted_.push_back(each.first);
    return accepts || each.second.expired();
  });
  if (std::ssize(accepted_) < at_least_) {
    has_kept_waiting_ |= !accepted_.empty() && offered_.empty();
    return false;
  }
  if (!request.empty() || !offered_.empty()) return false;
  if (!std::exchange(has_kept_waiting_, false)) return true;
  id_ = random_token();
  for (const std::string& newcomer : std::exchange(accepted_, {})) offer_to(newcomer);
  return false;
}

void Admission::invite(Invitation invitation) {
  for (const std::string& newcomer : accepted_) {
    store_.set(join_key(newcomer + "/reply"),
               bundle({encode(id_), encode(invitation.rank++), encode_all(invitation.job_ranks),
                       invitation.name, invitation.backend}),
               kTimeToStore);
  }
}

Invitation await_invitation(Store& store, int wish, const Options& options) {
  const std::string own = fmt::format("{}/{}", to_hex(random_token()), wish);
  std::vector<std::string> parts;
  std::string offer;
  Deadline next_request(Millis(0));
  // The request key is read first: rank 0 empties it only after it has made its offer.
  const auto step = [&] {
    const bool is_free = read_now(store, join_key("request")).empty();
    const std::string reply = read_now(store, join_key(own + "/reply"));
    parts = unbundle(reply);
    if (parts.size() == 1 && reply != offer) {
      store.set(join_key(own + "/accepted"), reply, kTimeToStore);
      offer = reply;
      next_request = Deadline(2 * kTimeToAccept);
    } else if (parts.size() <= 1 && is_free && next_request.expired()) {
      store.set(join_key("request"), own, kTimeToStore);
      if (!offer.empty()) next_request = Deadline(2 * kTimeToAccept);
    }
  };

  std::optional<Error> trouble;
  const auto describe = [&] {
    return Absence{"join", {}, trouble ? trouble->what() : "", "a group to call grow()"};
  };
  for (SupervisedWait wait(kNewcomer, options.timeout, options);;) {
    trouble = caught(step);
    if (parts.size() > 1) {
      return {decode<Token>(parts[0]), decode<int>(parts[1]), decode_all<int>(parts.at(2)),
              parts.at(3), parts.at(4)};
    }
    if (trouble && trouble->code() != Code::timeout) throw Error(*trouble);
    if (trouble) wait.deadline().expect_gap(kTimeToStore);
    wait.check(describe);
    std::this_thread::sleep_for(std::clamp<std::chrono::microseconds>(
        wait.deadline().waited() / 100, std::chrono::microseconds(500), Millis(4)));
  }
}

}  // namespace unisono::internal
