// libFuzzer's entry point for each parser. FUZZ_TARGET chooses the parser. A parser may throw an
// Error, and must do nothing worse: scripts/fuzz limits its time and memory.
#include <sys/socket.h>

#include <cstdlib>
#include <cstring>
#include <map>

#include "bootstrap/clique_id.hpp"
#include "bootstrap/root.hpp"
#include "core/text.hpp"
#include "multihost/fault/paxos.hpp"
#include "net/address.hpp"
#include "net/frame.hpp"

namespace unisono::internal {
namespace {

void require(bool holds) {
  if (!holds) std::abort();
}

void fuzz_frames(std::string_view input) {
  std::array<int, 2> ends{};
  require(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends.data()) == 0);
  const Fd writer(ends[0]);
  FrameStream stream{Fd(ends[1])};
  // Feed the input in two parts, as a network may deliver it.
  std::string whole;
  for (const std::string_view part :
       {input.substr(0, input.size() / 3), input.substr(input.size() / 3)}) {
    send(writer.get(), part.data(), part.size(), MSG_NOSIGNAL);
    while (const std::optional<Frame> frame = stream.receive(16 << 20)) {
      require(frame->key.size() <= Frame::kMaxKeyBytes);
      whole += frame->encode();
    }
  }
  require(input.starts_with(whole));
}

// Bit 0 of the first byte says whether the client knows the secret. The client sends the rest of
// the input: as raw bytes, or if bit 1 is set, as the bodies of a join and of one more message.
void fuzz_bootstrap(std::string_view input) {
  if (input.size() < 2) return;
  const JoinToken token = JoinToken::create();
  const bool knows_secret = (input[0] & 1) != 0;
  std::string bytes = knows_secret ? Frame{Frame::Kind::hello, to_hex(token.secret)}.encode() : "";
  if ((input[0] & 2) == 0) {
    bytes += input.substr(1);
  } else {
    const std::string join(input.substr(2, sizeof(JoinRequest)));
    std::string body(input.substr(2 + join.size()));
    if ((input[0] & 4) != 0) body.resize(sizeof(PackedError));
    bytes += frame_of(BootstrapMessage::join, join).encode() +
             frame_of(static_cast<BootstrapMessage>(input[1]), body).encode();
  }

  Attempt attempt(0, 2, {});
  BootstrapRoot root(attempt, token);
  FrameStream client(connect_to(token.name).socket);
  send(client.socket().get(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
  for (int turn = 0; turn < 5; ++turn) caught([&] { root.check([] { return Absence(); }); });
  const std::optional<Frame> reply = client.receive(kMaxBootstrapBytes);
  require(knows_secret || !reply || reply->kind == Frame::Kind::denied);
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
          {"frames", fuzz_frames},     {"bootstrap", fuzz_bootstrap}, {"errors", fuzz_errors},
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
