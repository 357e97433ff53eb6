#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>

#include <fstream>
#include <thread>

#include "net/address.hpp"
#include "net/frame.hpp"
#include "net/socket.hpp"
#include "support/folder.hpp"
#include "support/group.hpp"
#include "support/limit.hpp"
#include "support/served_store.hpp"
#include "support/stray.hpp"

namespace unisono::test {
namespace {

using enum Code;
using namespace std::string_literals;

class Stores : public testing::TestWithParam<std::string> {
 protected:
  Folder folder_;
  TcpStoreServer server_;
  std::shared_ptr<Store> store_ = GetParam() == "memory" ? memory_store()
                                  : GetParam() == "file"
                                      ? file_store(folder_.path / "a b" / "c")
                                      : tcp_store(server_.address(), server_.token());
};

INSTANTIATE_TEST_SUITE_P(, Stores, testing::Values("memory", "file", "tcp"),
                         [](const auto& kind) { return kind.param; });

TEST_P(Stores, HoldAnyBytes) {
  const std::vector<std::string> keys{"", "a", "A", "../../x", "a\0b"s, std::string(1024, '/')};
  for (const std::string& key : keys) {
    EXPECT_EQ(store_->get(key, 0ms), std::nullopt);
    store_->set(key, "old", 5s);
    store_->set(key, key, 5s);
  }
  for (const std::string& key : keys) EXPECT_EQ(store_->get(key, 5s), key);
}

TEST_P(Stores, WaitForAKey) {
  EXPECT_EQ(store_->get("key", 30ms), std::nullopt);
  const std::jthread writer([&] {
    std::this_thread::sleep_for(30ms);
    store_->set("key", "value", 5s);
  });
  EXPECT_EQ(store_->get("key", std::chrono::milliseconds::max()), "value");
}

TEST_P(Stores, HaveLimits) {
  std::string value(Store::max_value_bytes, 'v');
  store_->set("key", value, 60s);
  EXPECT_FAILS(store_->set("key", value + 'v', 5s), invalid_argument, {}, {"16 MiB"});
  EXPECT_FAILS(store_->get(std::string(1025, 'k'), 5s), invalid_argument, {}, {"1 KiB"});
  EXPECT_TRUE(store_->get("key", 60s) == value);
}

TEST(FileStore, KeepsItsFilesPrivateAndSaysWhyItCannot) {
  using std::filesystem::perms;
  const Folder folder;
  file_store(folder.path)->set("key", "value", 5s);
  const std::filesystem::directory_entry file = *std::filesystem::directory_iterator(folder.path);
  EXPECT_EQ(file.status().permissions(), perms::owner_read | perms::owner_write);
  EXPECT_TRUE(file_store(folder.path)->is_private());
  permissions(folder.path, perms::others_exec, std::filesystem::perm_options::add);
  EXPECT_FALSE(prefixed_store(file_store(folder.path), "x")->is_private());
  EXPECT_FAILS(file_store(file.path() / "below"), Code::system, {}, {"Not a directory"});
}

TEST(FileStore, RefusesAnotherUsersFile) {
  if (geteuid() != 0) GTEST_SKIP() << "it needs root";
  const Folder folder;
  file_store(folder.path)->set("key", "value", 5s);
  permissions(folder.path, std::filesystem::perms::all);
  ASSERT_EQ(chown(std::filesystem::directory_iterator(folder.path)->path().c_str(), 65534, 0), 0);
  EXPECT_FAILS(file_store(folder.path)->get("key", 5s), Code::system, {}, {"belong to this user"});
}

// Makes every read() of this thread fail as NFS does once another host has replaced the file.
void make_reads_stale() {
  std::array<sock_filter, 4> code{{BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
                                   BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_read, 0, 1),
                                   BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | ESTALE),
                                   BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)}};
  const sock_fprog program{code.size(), code.data()};
  ASSERT_EQ(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
  ASSERT_EQ(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program), 0);
}

TEST(FileStore, TakesAStaleFileForOneThatIsBeingReplaced) {
  const Folder folder;
  const auto store = file_store(folder.path);
  store->set("key", "value", 5s);
  std::jthread([&] {
    make_reads_stale();
    EXPECT_EQ(store->get("key", 10ms), std::nullopt);
  }).join();
  EXPECT_EQ(store->get("key", 0ms), "value");
}

TEST(TcpStore, NeedsItsToken) {
  const TcpStoreServer server;
  EXPECT_THAT(server.address(), testing::StartsWith("127.0.0.1:"));
  EXPECT_FAILS(tcp_store(server.address(), "guess")->get("key", 5s), invalid_argument, {},
               {"token"});
  EXPECT_FAILS(tcp_store(server.address(), ""), invalid_argument, {}, {"token"});
}

TEST(TcpStore, WaitsForItsServer) {
  const std::string address = TcpStoreServer().address();
  const auto store = tcp_store(address, "token");
  EXPECT_FAILS(store->set("key", "value", 30ms), timeout, {}, {address, "refused"});
  for (int restart = 0; restart < 2; ++restart) {
    const TcpStoreServer server(address, "token");
    EXPECT_FAILS(TcpStoreServer{address}, Code::system, {}, {"in use"});
    EXPECT_EQ(store->get("key", 0ms), std::nullopt);
    store->set("key", "value", 5s);
  }
}

TEST(TcpStore, GivesUpOnASilentListener) {
  internal::Address address{"127.0.0.1"};
  const std::vector<internal::Fd> listener = internal::listen_on(address);
  EXPECT_FAILS(tcp_store(address.to_string(), "token")->get("key", 10ms), timeout, {},
               {"does not answer"});
}

TEST(TcpStore, IgnoresStrays) {
  using namespace internal;
  const TcpStoreServer server;
  const std::string unasked = Frame{Frame::Kind::set, "key"}.encode();
  const std::vector<std::string> junk{"", "U", "GET / HTTP/1.1\r\nHost: x\r\n\r\n", unasked,
                                      std::string(5000, 'x')};
  std::vector<Fd> strays;
  for (size_t i = 0; i < 200; ++i) {
    strays.push_back(dial_as_stray(Address::parse(server.address())));
    const std::string& bytes = junk[i % junk.size()];
    send(strays.back().get(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
  }
  const auto store = tcp_store(server.address(), server.token());
  store->set("other", "value", 60s);
  EXPECT_EQ(store->get("other", 60s), "value");
  EXPECT_EQ(store->get("key", 0ms), std::nullopt);
}

#if !defined(__SANITIZE_ADDRESS__)  // UBSan needs a free descriptor to check a type
TEST(TcpStore, ServesMoreClientsThanItHasDescriptors) {
  std::optional<ServedStore> server;
  {
    const Limit limit(RLIMIT_NOFILE, 40);
    server.emplace();
  }
  std::vector<std::shared_ptr<Store>> clients;
  for (int i = 0; i < 100; ++i)
    clients.emplace_back(server->open())->set(std::to_string(i), "value", 60s);
  for (const auto& client : clients) EXPECT_EQ(client->get("99", 60s), "value");
}
#endif

TEST(Addresses, ReadAsPeopleWriteThem) {
  for (const char* good : {"127.0.0.1:80", "node-1.example:65535", "[::1]:29500"}) {
    EXPECT_EQ(internal::Address::parse(good).to_string(), good);
  }
  EXPECT_EQ(internal::Address::parse("[\t::1 ]:3").to_string(), "[::1]:3");
  for (const char* bad :
       {"", "host", ":80", "host:", "host:65536", "host:-1", "::1:80", "[::1]", "a b:1"}) {
    EXPECT_FAILS(internal::Address::parse(bad), invalid_argument, {}) << bad;
  }
}

}  // namespace
}  // namespace unisono::test
