// The store uses PMIx's publish and lookup. Put and get would share their data and their fences
// with an MPI in this process, and a fence cannot say which rank is missing.
#include "store/pmix_store.hpp"

#include "core/errors.hpp"
#include "store/common.hpp"
#include "store/pmix_client.hpp"

namespace unisono::internal {
namespace {

// In PMIx only a key's publisher can replace its value. So only rank 0 writes, which is enough: all
// that another rank would write is a request for TCP, and this job is known to need that. Where
// rank 0 sets an empty value for others to replace, the store makes that request in their place.
class PmixStore final : public Store, public Addressed {
 public:
  explicit PmixStore(int rank) : is_root_(rank == 0) {}
  ~PmixStore() override { per_process<PmixClient>().release(); }

  void set(std::string_view key, std::string_view value, Millis timeout) override {
    if (!is_root_) return;
    const std::string text(value.empty() ? "spans hosts" : value);
    request(timeout, [name = std::string(key), text](PmixClient& client) {
      client.publish(name, text);
      return "";
    });
    if (!address()) find_last_host(timeout);
  }

  std::optional<std::string> get(std::string_view key, Millis timeout) override {
    std::string value = request(
        timeout, [name = std::string(key)](PmixClient& client) { return client.look_up(name); });
    if (value.empty()) return std::nullopt;
    return value;
  }

  // Rank 0 listens on the interface that leads to the job's last host.
  std::optional<Address> address() const override {
    const std::scoped_lock lock(mutex_);
    if (last_host_.empty()) return std::nullopt;
    return Address{last_host_, 1};
  }

  bool is_absent() const override { return false; }
  // The server shows what a client has published only to clients of the same user.
  bool is_private() const override { return true; }

 private:
  void find_last_host(Millis timeout) {
    const std::string hosts = request(timeout, [](PmixClient& client) {
      std::string list;
      caught([&] { list = client.get(pmix::kNodeList); });  // a launcher need not give it
      return list;
    });
    const std::scoped_lock lock(mutex_);
    last_host_ = hosts.substr(hosts.rfind(',') + 1);
  }

  static std::string request(Millis timeout, const std::function<std::string(PmixClient&)>& ask) {
    auto& client = per_process<PmixClient>();
    const auto answer = std::make_shared<std::string>();
    if (!client.run(timeout, [&client, ask, answer] { *answer = ask(client); }))
      throw Error(Code::timeout, "the launcher's PMIx server does not answer");
    return *answer;
  }

  bool is_root_;
  mutable std::mutex mutex_;
  std::string last_host_;
};

}  // namespace

std::shared_ptr<Store> pmix_store(int rank) { return std::make_shared<PmixStore>(rank); }

}  // namespace unisono::internal
