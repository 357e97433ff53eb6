// libFuzzer's entry point for each parser. FUZZ_TARGET chooses the parser. A parser may throw an
// Error, and must do nothing worse: scripts/fuzz limits its time and memory.
#include <sys/socket.h>

#include <cstdlib>
#include <cstring>
#include <map>

#include "bootstrap/clique_id.hpp"
#include "bootstrap/root.hpp"
#include "core/text.hpp"
#include "elastic/paxos.hpp"
#include "multihost/transport/tcp_stream.hpp"
#include "net/address.hpp"
#include "net/frame.hpp"

namespace unisono::internal {
namespace {

void require(bool holds) {
  if (!holds) std::abort();
}

// The two ends of a socket pair, as connections with one key.
struct Pair {
  Pair() {
    std::array<int, 2> ends{};
    require(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends.data()) == 0);
    dialer.emplace(Fd(ends[0]), Connection::Side::dialer, Credentials());
    listener.emplace(Fd(ends[1]), Connection::Side::listener, Credentials());
  }

  void take_turns(int turns) {
    for (int turn = 0; turn < turns; ++turn) (turn % 2 == 0 ? dialer : listener)->prove();
  }

  std::optional<Connection> dialer;
  std::optional<Connection> listener;
};

constexpr int kTurnsOfAHandshake = 5;

void send_raw(const Connection& from, std::string_view bytes) {
  send(from.socket().get(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
}

// A real handshake runs for as many turns as the first byte says, and the rest of the input takes
// the place of the next message. No such message may be taken for a proof.
void fuzz_handshake(std::string_view input) {
  if (input.empty()) return;
  Pair pair;
  const int turns = static_cast<unsigned char>(input[0]) % (kTurnsOfAHandshake - 1);
  pair.take_turns(turns);
  Connection& hearer = turns % 2 == 0 ? *pair.listener : *pair.dialer;
  hearer.prove();
  send_raw(turns % 2 == 0 ? *pair.dialer : *pair.listener, input.substr(1));
  require(hearer.prove() != Connection::Proof::given);
}

// Feeds the input in two parts, as a network may deliver it.
void feed(const Connection& from, std::string_view input, FunctionRef<void()> read) {
  for (const std::string_view part :
       {input.substr(0, input.size() / 3), input.substr(input.size() / 3)}) {
    send_raw(from, part);
    read();
  }
}

void fuzz_frames(std::string_view input) {
  Pair pair;
  pair.take_turns(kTurnsOfAHandshake);
  FrameStream stream(std::move(*pair.listener), 16 << 20);
  std::string whole;
  feed(*pair.dialer, input, [&] {
    while (const std::optional<Frame> frame = stream.receive()) {
      require(frame->key.size() <= Frame::kMaxKeyBytes);
      whole += frame->encode();
    }
  });
  require(stream.proof() == Connection::Proof::given && input.starts_with(whole));
}

void fuzz_transport(std::string_view input) {
  Pair pair;
  pair.take_turns(kTurnsOfAHandshake);
  Receives receives;
  TcpStream stream(receives);
  stream.attach(std::move(*pair.listener));
  std::vector<std::byte> bulk(100);
  receives.post(bulk);
  feed(*pair.dialer, input, [&] {
    stream.assume_readable();
    while (stream.advance([&](ConstBytes message) { require(message.size() < input.size()); })) {
    }
  });
  require(receives.received() <= bulk.size());
}

// Bit 0 of the first byte says whether the client knows the key. The client sends the rest of the
// input: as raw bytes, or if bit 1 is set, as the bodies of a join and of one more message.
void fuzz_bootstrap(std::string_view input) {
  if (input.size() < 2) return;
  const Credentials credentials{random_token(), random_token()};
  const bool knows_key = (input[0] & 1) != 0;
  std::string bytes(input.substr(1));
  if ((input[0] & 2) != 0) {
    const std::string join(input.substr(2, sizeof(JoinRequest)));
    std::string body(input.substr(2 + join.size()));
    if ((input[0] & 4) != 0) body.resize(sizeof(PackedError));
    bytes = frame_of(BootstrapMessage::join, join).encode() +
            frame_of(static_cast<BootstrapMessage>(input[1]), body).encode();
  }

  Attempt attempt(0, 2, {});
  BootstrapRoot root(attempt, credentials);
  const auto serve = [&] { caught([&] { root.check([] { return Absence(); }); }); };
  Connection client(connect_to(credentials.purpose).socket, Connection::Side::dialer, credentials);
  while (knows_key && client.prove() == Connection::Proof::pending) serve();
  send_raw(client, bytes);
  for (int turn = 0; turn < 5; ++turn) serve();
  char reply = 0;
  require(knows_key || recv(client.socket().get(), &reply, 1, 0) <= 0);
}

void fuzz_contact(std::string_view input) {
  const std::string wire = Contact::from_wire(input).to_wire();
  require(Contact::from_wire(wire).to_wire() == wire);
}

void fuzz_errors(std::string_view input) {
  std::string padded(input);
  padded.resize(sizeof(PackedError));
  const Error error = decode<PackedError>(padded).unpack();
  require(std::ssize(error.ranks()) <= kMaxRanks && error.code() <= Code::system);
}

void fuzz_election(std::string_view input) {
  require(PaxosRequest::from_wire(input).to_wire() == input);
  PaxosReply::from_wire(input);
}

void fuzz_clique_id(std::string_view input) {
  // Also parse the input as the tail of a valid id, which random text would seldom reach.
  std::string text = id_of({}).to_string();
  text.replace(80, std::min(2 * input.size(), text.size() - 80),
               to_hex({reinterpret_cast<const unsigned char*>(input.data()), input.size()}), 0,
               text.size() - 80);
  caught([&] { root_addresses_in(CliqueId::from_string(text)); });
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
          {"handshake", fuzz_handshake}, {"transport", fuzz_transport}, {"contact", fuzz_contact},
          {"frames", fuzz_frames},       {"bootstrap", fuzz_bootstrap}, {"errors", fuzz_errors},
          {"election", fuzz_election},   {"clique-id", fuzz_clique_id}, {"address", fuzz_address},
          {"size", fuzz_size},           {"duration", fuzz_duration},
      }
          .at(environment_variable("FUZZ_TARGET").value());
  try {
    target({data, size});
  } catch (const unisono::Error&) {
    return 0;
  }
  return 0;
}
