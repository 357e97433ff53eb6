// libFuzzer's way into each parser. FUZZ_TARGET chooses one. A parser may throw an Error, and must
// do nothing worse: scripts/fuzz limits its time and memory.
#include <sys/socket.h>

#include <cstdlib>
#include <cstring>
#include <map>

#include "bootstrap/clique_id.hpp"
#include "bootstrap/handshake.hpp"
#include "core/text.hpp"
#include "multihost/fault/message.hpp"
#include "multihost/fault/paxos.hpp"
#include "net/address.hpp"
#include "net/frame.hpp"

namespace unisono::internal {
namespace {

void require(bool holds) {
  if (!holds) std::abort();
}

ConstBytes bytes_in(std::string_view text) { return std::as_bytes(std::span(text)); }

void fuzz_frames(std::string_view input) {
  std::array<int, 2> ends{};
  require(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends.data()) == 0);
  const Fd writer(ends[0]);
  FrameStream stream{Fd(ends[1])};
  // In two parts, as a network may deliver it.
  std::string whole;
  for (const std::string_view part :
       {input.substr(0, input.size() / 3), input.substr(input.size() / 3)}) {
    send(writer.get(), part.data(), part.size(), MSG_NOSIGNAL);
    while (const std::optional<Frame> frame = stream.receive(Store::max_value_bytes)) {
      require(frame->key.size() <= Store::max_key_bytes);
      whole += frame->encode();
    }
  }
  require(input.starts_with(whole));
}

// The first byte says whether the caller knows the secret. A Hello and a Report follow.
void fuzz_handshake(std::string_view input) {
  if (input.empty()) return;
  const JoinToken token = JoinToken::create();
  const bool knows_secret = (input[0] & 1) != 0;
  std::string hello(input.substr(1, sizeof(Hello) + (input[0] == 2 ? 1 : 0)));
  std::string report(input.substr(1 + hello.size()));
  if (knows_secret) hello.replace(0, sizeof(Token), encode(token.secret));
  if ((input[0] & 4) != 0) report.resize(sizeof(Report));

  Attempt attempt(0, 2, {});
  Fd caller;
  int turns = 0;
  const auto call = [&] {
    caller = call_at(token.name);
    send_bytes(caller, bytes_in(hello), {});
    send_bytes(caller, bytes_in(report), {});
  };
  const auto leave = [&] {
    if (++turns == (knows_secret ? 3 : 2)) throw Error(Code::aborted, "that was all");
  };
  caught([&] { lead_group(attempt, token, call, leave); });
  char first = 0;
  require(knows_secret || recv(caller.get(), &first, 1, MSG_DONTWAIT) <= 0);
}

void fuzz_errors(std::string_view input) {
  std::string padded(input);
  padded.resize(sizeof(PackedError));
  const Error error = decode<PackedError>(padded).unpack();
  require(std::ssize(error.ranks()) <= kMaxRanks && error.code() <= Code::system);
}

void fuzz_election(std::string_view input) {
  IncomingLetter letter(Token{});
  Delivery state = Delivery::under_way;
  for (std::string_view rest = input; !rest.empty() && state == Delivery::under_way;) {
    const std::string_view part = rest.substr(0, std::min<size_t>(letter.missing(), 7));
    rest.remove_prefix(part.size());
    state = letter.append(part);
  }
  if (state != Delivery::whole) return;
  require(input.starts_with(std::string(sizeof(Token), '\0')));
  require(PaxosRequest::from_wire(letter.body()).to_wire() == letter.body());
  Reply::from_wire(letter.body());
}

void fuzz_clique_id(std::string_view input) {
  // Also as the tail of a real one, which random text would seldom get to.
  std::string text = id_of({}).to_string();
  text.replace(80, std::min(2 * input.size(), text.size() - 80),
               to_hex({reinterpret_cast<const unsigned char*>(input.data()), input.size()}), 0,
               text.size() - 80);
  caught([&] { root_address_in(CliqueId::from_string(text)); });
  const CliqueId id = CliqueId::from_string(input);
  require(CliqueId::from_string(id.to_string()) == id);
}

void fuzz_address(std::string_view input) {
  const Address address = Address::parse(input);
  std::optional<Address> again;
  caught([&] { again = Address::parse(address.to_string()); });
  require(again && again->host == address.host && again->port == address.port);
}

void fuzz_size(std::string_view input) {
  const uint64_t bytes = parse_size("size", input);
  uint64_t again = 0;
  caught([&] { again = parse_size("size", format_size(bytes)); });
  require(again == bytes);
}

void fuzz_duration(std::string_view input) {
  const Millis duration = parse_duration("duration", input);
  require(duration >= Millis(0) && !format_duration(duration).empty());
}

}  // namespace
}  // namespace unisono::internal

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  using namespace unisono::internal;
  static const auto target =
      std::map<std::string, void (*)(std::string_view)>{
          {"frames", fuzz_frames},     {"handshake", fuzz_handshake}, {"errors", fuzz_errors},
          {"election", fuzz_election}, {"clique-id", fuzz_clique_id}, {"address", fuzz_address},
          {"size", fuzz_size},         {"duration", fuzz_duration},
      }
          .at(environment_variable("FUZZ_TARGET").value());
  try {
    target({data, size});
  } catch (const unisono::Error&) {
    return 0;
  }
  return 0;
}
