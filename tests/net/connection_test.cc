// The one connection: who gets in, what an eavesdropper sees, and which address wins.
#include "net/connection.hpp"

#include <sys/socket.h>

#include <numeric>

#include "core/text.hpp"
#include "net/door.hpp"
#include "net/frame.hpp"
#include "net/wire.hpp"
#include "support/group.hpp"
#include "support/stray.hpp"

namespace unisono::test {
namespace {

using internal::Address;
using internal::Credentials;
using internal::Dialer;
using internal::FrameStream;
using Link = internal::Connection;

const Credentials kRight{internal::digest("key"), internal::digest("rank 1")};

// A Door on loopback, which one thread drives along with its clients.
struct Host {
  explicit Host(const Credentials& credentials = kRight) {
    for (internal::Fd& socket : listen_on(address)) door.listen(std::move(socket), credentials);
  }

  void serve() {
    door.admit([&](Link client) { clients.emplace_back(std::move(client), 64 << 20); });
  }

  Address address{"127.0.0.1"};
  internal::Door door;
  std::deque<FrameStream> clients;
};

// Passes bytes on between one client and `target`, and keeps a copy.
struct Eavesdropper {
  explicit Eavesdropper(const Address& target) : ends{internal::Fd(), dial_as_stray(target)} {}

  void serve() {
    if (!ends[0]) ends[0] = internal::accept_client(listeners[0]);
    for (const int from : {0, 1}) {
      std::array<char, 4096> bytes{};
      const ssize_t length = ends[0] ? recv(ends.at(from).get(), bytes.data(), bytes.size(), 0) : 0;
      if (length <= 0) continue;
      if (std::exchange(corrupts, false)) bytes.at(length - 1) ^= 1;
      heard.at(from).append(bytes.data(), length);
      send(ends.at(1 - from).get(), bytes.data(), length, MSG_NOSIGNAL);
    }
  }

  Address address{"127.0.0.1"};
  std::vector<internal::Fd> listeners = listen_on(address);
  std::array<internal::Fd, 2> ends;
  std::array<std::string, 2> heard;
  bool corrupts = false;
};

FrameStream dial(Dialer dialer, const std::function<void()>& serve) {
  std::optional<Link> link;
  eventually([&] { return serve(), (link = dialer.wait(1ms)).has_value(); });
  return {std::move(link.value()), 64 << 20};
}

std::string pass(FrameStream& from, Host& to, const std::string& text,
                 const std::function<void()>& serve) {
  from.send({internal::Frame::Kind::message, "", text});
  for (const internal::Deadline deadline(60s); !deadline.expired(); serve()) {
    from.receive();
    if (to.clients.empty()) continue;
    if (const auto frame = to.clients[0].receive()) return frame->value;
    if (to.clients[0].has_ended()) break;
  }
  return "";
}

TEST(Connection, UsesHmacSha256) {
  // Test case 2 of RFC 4231.
  EXPECT_EQ(internal::to_hex(internal::keyed_digest("Jefe", "what do ya want for nothing?")),
            "5bdcc146bf60754e6a042426089575c7");
}

TEST(Connection, CarriesAnyAmountInPlainOrEncrypted) {
  for (const std::string setting : {"", " ON\n"}) {
    Child([&] {
      setenv("UNISONO_ENCRYPT", setting.c_str(), 1);
      Host host({kRight.key, kRight.purpose});
      const auto serve = [&] { host.serve(); };
      FrameStream stream = dial({{host.address}, kRight}, serve);
      EXPECT_EQ(stream.connection().is_encrypted(), !setting.empty());
      std::string text(20 << 20, '\0');
      std::iota(text.begin(), text.end(), 'a');
      EXPECT_TRUE(pass(stream, host, text, serve) == text);
      // More records than one TLS key may take.
      for (int count = 0; count < 20'000; ++count) ASSERT_EQ(pass(stream, host, "x", [] {}), "x");
    }).join();
  }
}

TEST(Connection, RefusesAnUnknownSetting) {
  Child([] {
    setenv("UNISONO_ENCRYPT", "maybe", 1);
    EXPECT_FAILS(internal::encryption_setting(), Code::invalid_argument, {}, {"maybe", "on, off"});
  }).join();
}

TEST(Connection, WithAnotherKeyIsDeniedAndSaysWhatToDo) {
  Host host;
  Dialer dialer({host.address}, {internal::digest("guess"), kRight.purpose});
  EXPECT_FAILS(while (true)(host.serve(), dialer.wait(1ms)), Code::invalid_argument, {},
               {host.address.to_string(), "different keys", "UNISONO_TOKEN"});
  EXPECT_TRUE(host.clients.empty());
}

TEST(Connection, GoesToTheAddressThatProvesItself) {
  Address refusing{"127.0.0.1"};
  listen_on(refusing);
  Address silent{"127.0.0.1"};
  const std::vector<internal::Fd> never_accepts = listen_on(silent);
  Host another_rank({kRight.key, internal::digest("rank 2")});
  Host another_key({internal::digest("other"), kRight.purpose});
  Host right;
  const auto serve = [&] { another_rank.serve(), another_key.serve(), right.serve(); };
  FrameStream stream =
      dial({{refusing, silent, another_rank.address, another_key.address, right.address}, kRight},
           serve);
  EXPECT_EQ(pass(stream, right, "hello", serve), "hello");
  EXPECT_TRUE(another_rank.clients.empty() && another_key.clients.empty());
}

TEST(Connection, ShowsARelayNothingAndNoticesItsChanges) {
  Host host;
  Eavesdropper relay(host.address);
  const auto serve = [&] { relay.serve(), host.serve(), relay.serve(); };
  FrameStream stream = dial({{relay.address}, kRight}, serve);
  EXPECT_EQ(pass(stream, host, "the weights", serve), "the weights");
  for (const std::string& secret : {std::string("the weights"), internal::encode(kRight.key)})
    EXPECT_EQ((relay.heard[0] + relay.heard[1]).find(secret), std::string::npos);
  relay.corrupts = true;
  EXPECT_EQ(pass(stream, host, "more", serve), "");
  EXPECT_EQ(host.clients.at(0).connection().end(), internal::ByteStream::End::broken);

  const internal::Fd replay = dial_as_stray(host.address);
  send(replay.get(), relay.heard[0].data(), relay.heard[0].size(), MSG_NOSIGNAL);
  eventually([&] {
    char byte = 0;
    host.serve();
    const ssize_t length = recv(replay.get(), &byte, 1, 0);
    return length == 0 || (length < 0 && errno != EAGAIN);
  });
  EXPECT_EQ(host.clients.size(), 1U);
}

TEST(Connection, TellsAResetFromAnOrderlyEndEvenAfterAWrite) {
  using End = internal::ByteStream::End;
  for (const End end : {End::orderly, End::broken}) {
    Host host;
    FrameStream stream = dial({{host.address}, kRight}, [&] { host.serve(); });
    const linger abrupt{end == End::broken ? 1 : 0, 0};
    setsockopt(host.clients.at(0).connection().socket().get(), SOL_SOCKET, SO_LINGER, &abrupt,
               sizeof(abrupt));
    host.clients.clear();
    eventually([&] {
      return stream.send({internal::Frame::Kind::message}), !stream.connection().can_write();
    });
    stream.receive();
    EXPECT_EQ(stream.connection().end(), end);
  }
}

TEST(Addresses, ArePrivateOnlyInTheirRanges) {
  for (const char* ip :
       {"10.255.0.1", "172.16.0.0", "172.31.255.255", "192.168.1.1", "100.64.0.0",
        "100.127.255.255", "169.254.3.3", "127.0.0.2", "::1", "fd00::1", "fe80::1%eth0"})
    EXPECT_TRUE(internal::is_private(ip)) << ip;
  for (const char* ip : {"11.0.0.0", "172.15.255.255", "172.32.0.0", "100.63.255.255",
                         "100.128.0.0", "192.0.2.1", "2001:db8::1", "::2", "fec0::1", "name"})
    EXPECT_FALSE(internal::is_private(ip)) << ip;
}

}  // namespace
}  // namespace unisono::test
