#include "bootstrap/root.hpp"

#include <numeric>

#include "core/backoff.hpp"
#include "core/text.hpp"
#include "net/wire.hpp"

namespace unisono::internal {
namespace {

constexpr Millis kHallNap{50};

// Its start never changes, so that any two versions can tell that they differ.
struct Terms {
  uint32_t version;
  int32_t size;
  Token id;
};

}  // namespace

Hall::Hall(Attempt& attempt, Address address, const Token& secret)
    : attempt_(&attempt), address_(std::move(address)) {
  if (attempt.rank == 0) {
    server_ = std::make_unique<TcpStoreServer>(address_.to_string(), to_hex(secret));
    address_ = Address::parse(server_->address());
  }
  store_ = tcp_store(address_.to_string(), to_hex(secret));
}

Hall Hall::open(Attempt& attempt, const Address& address, const Token& secret) {
  Hall hall(attempt, address, secret);
  hall.id_ = random_token();
  hall.write("terms", encode(Terms{kProtocolVersion, attempt.size, hall.id_}));
  return hall;
}

std::optional<Hall> Hall::enter(Attempt& attempt, const Address& address, const Token& secret) {
  Hall hall(attempt, address, secret);
  std::optional<std::string> text;
  const auto is_shut = caught([&] {
    if (hall.store_->get(hall.key_of("came", attempt.rank), {})) return;
    text = hall.store_->get("terms", kHallNap);
    if (!text) return;
    hall.tripwire_ =
        std::make_unique<LivenessListener>(Interface{"", source_towards(address).value()});
    hall.store_->set(hall.key_of("came", attempt.rank), hall.tripwire_->address(), kHallNap);
  });
  if (is_shut || !text) return std::nullopt;

  const auto terms = decode<Terms>(*text);
  hall.id_ = terms.id;
  const auto differ = [&](const std::string& how) {
    hall.give_up(
        {Code::mismatch, fmt::format("connect: rank {} {}", attempt.rank, how), {attempt.rank}});
  };
  if (terms.version != kProtocolVersion) differ("runs another version of Unisono");
  if (terms.size != attempt.size)
    differ(fmt::format("passed size {}, rank 0 passed {}", attempt.size, terms.size));
  return hall;
}

std::string Hall::key_of(std::string_view what, int rank) const {
  return fmt::format("{} {}", what, rank);
}

// A hall that has once answered and is now shut has lost its rank 0. One that is silent may be
// slow.
void Hall::persist(FunctionRef<void()> request) {
  for (Backoff backoff;; backoff.pause()) {
    const std::optional<Error> error = caught(request);
    if (!error) return;
    if (error->code() != Code::timeout) throw Error(*error);
    if (tells_of_refusal(error->what()))
      throw Error(Code::peer_lost, "connect: rank 0 died or gave up", {0});
    attempt_->check([&] { return Absence{"connect", {0}, error->what()}; });
  }
}

std::optional<std::string> Hall::read(const std::string& key, Millis wait) {
  std::optional<std::string> value;
  persist([&] { value = store_->get(key, wait); });
  return value;
}

void Hall::write(const std::string& key, std::string_view value) {
  persist([&] { store_->set(key, value, kHallNap); });
}

void Hall::throw_if_failed() {
  if (const auto failure = read("failure")) throw decode<PackedError>(*failure).unpack();
}

// Only a set-up that drags on pays for the connections.
std::vector<int> Hall::find_the_dead() {
  std::vector<int> dead;
  if (attempt_->rank != 0 || !next_watch_.expired()) return dead;
  next_watch_.restart();
  for (int rank = 1; rank < attempt_->size; ++rank) {
    if (!lookouts_.contains(rank)) {
      const std::optional<std::string> address = read(key_of("came", rank));
      if (!address) continue;
      lookouts_.try_emplace(rank, *address, Presence::dead);
    }
    if (lookouts_.at(rank).news() == Presence::dead) dead.push_back(rank);
  }
  return dead;
}

void Hall::check(const std::vector<int>& ranks, const std::string& detail) {
  // First, since a rank that gives up says why before it goes.
  const std::vector<int> dead = find_the_dead();
  throw_if_failed();
  if (!dead.empty())
    throw Error(Code::peer_lost, fmt::format("connect: {} died or exited", name_ranks(dead)), dead);
  attempt_->check([&] { return Absence{"connect", ranks, detail}; });
}

void Hall::give_up(const Error& error, bool some_have_left) {
  Error first = error;
  caught([&] {
    if (const auto earlier = read("failure")) {
      first = decode<PackedError>(*earlier).unpack();
    } else {
      write("failure", encode(PackedError(error)));
    }
    if (attempt_->rank != 0) return write(key_of("told", attempt_->rank), "");

    const Code code = first.code();
    const Millis longest = code == Code::timeout || code == Code::aborted ? Millis(500)
                           : code == Code::mismatch || code == Code::peer_lost || some_have_left
                               ? kBriefStay
                               : attempt_->patience.deadline().left(Millis::max());
    stay_open(longest);
  });
  throw Error(first);
}

// It is only a courtesy, without which rank 0 may wait a little longer.
void Hall::sign_out() {
  caught([&] { store_->set(key_of("told", attempt_->rank), "", kHallNap); });
}

void Hall::stay_open(Millis longest, std::span<const int> lost) {
  const Deadline stay(longest);
  for (int rank = 1;
       rank < attempt_->size && !stay.expired() && !is_interrupted(attempt_->options);) {
    if (std::ranges::count(lost, rank) != 0 || read(key_of("told", rank), kHallNap)) ++rank;
  }
}

std::string Hall::confer(FunctionRef<std::string()> report,
                         FunctionRef<Texts(const Texts&)> answer) {
  ++phase_;
  std::string text;
  const auto error = caught([&] {
    if (const auto cause = caught([&] { text = report(); })) {
      throw cause->ranks().empty() ? blame("connect", attempt_->rank, *cause) : *cause;
    }
    if (attempt_->rank != 0) {
      write(key_of(fmt::format("report {}", phase_), attempt_->rank), text);
      text = await_answer();
      return;
    }
    const Texts answers = answer(collect(std::move(text)));
    write("absent", encode(PackedError({Code::timeout, "", {0}})));
    for (int rank = 1; rank < attempt_->size; ++rank)
      write(key_of(fmt::format("answer {}", phase_), rank), answers[rank]);
    text = answers[0];
  });
  if (error) give_up(*error);
  return text;
}

// The others may run out of time first, so they are kept told of who is missing.
Hall::Texts Hall::collect(std::string own) {
  const std::string what = fmt::format("report {}", phase_);
  Texts reports(attempt_->size);
  reports[0] = std::move(own);
  std::vector<int> absent(attempt_->size - 1);
  std::iota(absent.begin(), absent.end(), 1);
  for (size_t told = 0;;) {
    bool may_wait = true;
    std::erase_if(absent, [&](int rank) {
      std::optional<std::string> report = read(key_of(what, rank), may_wait ? kHallNap : Millis());
      may_wait &= report.has_value();
      if (report) reports[rank] = std::move(*report);
      return report.has_value();
    });
    if (absent.empty()) return reports;
    if (std::exchange(told, absent.size()) != absent.size())
      write("absent", encode(PackedError({Code::timeout, "", absent})));
    check(absent, phase_ == 1 ? "it has not started, or cannot reach " + address_.to_string() : "");
  }
}

std::string Hall::await_answer() {
  while (true) {
    if (auto answer = read(key_of(fmt::format("answer {}", phase_), attempt_->rank), kHallNap))
      return *answer;
    throw_if_failed();
    attempt_->check([&] {
      const std::optional<std::string> text = read("absent");
      const Error absent =
          text ? decode<PackedError>(*text).unpack() : Error(Code::timeout, "", {0});
      std::vector<int> ranks(absent.ranks().begin(), absent.ranks().end());
      std::erase(ranks, attempt_->rank);
      return Absence{"connect", ranks.empty() ? std::vector{0} : ranks};
    });
  }
}

}  // namespace unisono::internal
