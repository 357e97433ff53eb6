// The layout of an id, and the stores that this process serves.
#include "rendezvous.hpp"

#include <netdb.h>
#include <netinet/in.h>
#include <unistd.h>

#include <array>
#include <bit>
#include <cstring>
#include <map>
#include <mutex>

namespace unisono::nccl {
namespace {

constexpr uint32_t kMagic = 0x756e6931;

struct Id {
  uint64_t nonce;
  sockaddr_in6 root;  // or a sockaddr_in
  std::array<char, 20> more_of_nccls;

  struct Ours {
    uint32_t magic;
    uint32_t port;
    std::array<char, 64> token;

    bool operator==(const Ours&) const = default;
  } ours;
};
static_assert(sizeof(Id) == sizeof(ncclUniqueId));

std::string address_of(const Id& id) {
  std::array<char, NI_MAXHOST> host{};
  if (getnameinfo(reinterpret_cast<const sockaddr*>(&id.root), sizeof(id.root), host.data(),
                  host.size(), nullptr, 0, NI_NUMERICHOST) != 0)
    throw Error(Code::unsupported, "this NCCL's ids have another layout");
  const std::string name = host.data();
  return (id.root.sin6_family == AF_INET6 ? '[' + name + ']' : name) + ':' +
         std::to_string(id.ours.port);
}

// An id may pass through a store that others can read, such as PyTorch's. So this hides the token
// from connect(), which then takes the job's key from elsewhere.
class PublicStore final : public Store {
 public:
  explicit PublicStore(std::shared_ptr<Store> store) : store_(std::move(store)) {}

  void set(std::string_view key, std::string_view value,
           std::chrono::milliseconds timeout) override {
    store_->set(key, value, timeout);
  }
  std::optional<std::string> get(std::string_view key, std::chrono::milliseconds timeout) override {
    return store_->get(key, timeout);
  }

 private:
  std::shared_ptr<Store> store_;
};

}  // namespace

void add_store_to(ncclUniqueId& id) {
  if (std::getenv("NCCL_COMM_ID") != nullptr)
    throw Error(Code::unsupported, "with NCCL_COMM_ID, the ranks share no id");
  auto own = std::bit_cast<Id>(id);
  if (own.ours != Id::Ours()) throw Error(Code::unsupported, "this NCCL's ids have no room");

  // They serve until the process ends. A forked child has none of its parent's threads.
  static std::mutex mutex;
  static auto& servers = *new std::map<std::pair<pid_t, std::string>, TcpStoreServer>();
  const std::scoped_lock lock(mutex);
  const std::string address = address_of(own);
  const TcpStoreServer& server = servers.try_emplace({getpid(), address}, address).first->second;
  own.ours.magic = kMagic;
  own.ours.port = std::stoi(server.address().substr(server.address().rfind(':') + 1));
  server.token().copy(own.ours.token.data(), own.ours.token.size());
  id = std::bit_cast<ncclUniqueId>(own);
}

std::shared_ptr<Store> store_in(const ncclUniqueId& id) {
  const auto own = std::bit_cast<Id>(id);
  if (own.ours.magic != kMagic)
    throw Error(Code::unsupported, "the layer did not make its ncclUniqueId");
  const std::string token(own.ours.token.data(),
                          strnlen(own.ours.token.data(), own.ours.token.size()));
  const std::string prefix =
      std::to_string(own.nonce) + '/' + std::to_string(own.root.sin6_port) + '/';
  return std::make_shared<PublicStore>(prefixed_store(tcp_store(address_of(own), token), prefix));
}

}  // namespace unisono::nccl
