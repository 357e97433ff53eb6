// The memory store, the prefixed store, and the argument checks of all stores.
#include <condition_variable>
#include <map>
#include <mutex>

#include <fmt/format.h>

#include <unisono/error.hpp>
#include <unisono/store.hpp>

#include "core/deadline.hpp"
#include "core/errors.hpp"
#include "core/text.hpp"
#include "store/common.hpp"

namespace unisono {

void internal::check_entry(std::string_view key, std::string_view value) {
  if (key.size() > Store::max_key_bytes) {
    reject("a store key of {} bytes is past the limit of 1 KiB", key.size());
  }
  if (value.size() > Store::max_value_bytes) {
    reject("a store value of {} bytes is past the limit of 16 MiB", value.size());
  }
}

internal::Credentials internal::store_credentials(std::string_view token) {
  if (token.empty() || token.size() > Store::max_key_bytes) {
    reject("the store's token has {} bytes, and needs 1 to 1024", token.size());
  }
  return {keyed_digest(trim(token), "store"), digest("store")};
}

namespace {

using internal::Millis;

class MemoryStore final : public Store {
 public:
  void set(std::string_view key, std::string_view value, Millis /*timeout*/) override {
    internal::check_entry(key, value);
    const std::scoped_lock lock(mutex_);
    entries_[std::string(key)] = value;
    changed_.notify_all();
  }

  std::optional<std::string> get(std::string_view key, Millis timeout) override {
    internal::check_entry(key);
    const internal::Deadline deadline(timeout);
    std::unique_lock lock(mutex_);
    while (true) {
      if (const auto found = entries_.find(key); found != entries_.end()) return found->second;
      if (deadline.expired()) return std::nullopt;
      changed_.wait_for(lock, deadline.left(std::chrono::minutes(1)));
    }
  }

  bool is_private() const override { return true; }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<std::string, std::string, std::less<>> entries_;
};

class PrefixedStore final : public Store, public internal::Addressed {
 public:
  PrefixedStore(std::shared_ptr<Store> store, std::string prefix)
      : store_(std::move(store)), prefix_(std::move(prefix)) {}

  std::optional<internal::Address> address() const override {
    return internal::server_address_of(*store_);
  }

  bool is_absent() const override { return addressed_ != nullptr && addressed_->is_absent(); }
  std::string token() const override { return addressed_ != nullptr ? addressed_->token() : ""; }
  bool is_private() const override { return store_->is_private(); }

  void set(std::string_view key, std::string_view value, Millis timeout) override {
    store_->set(prefix_ + std::string(key), value, timeout);
  }

  std::optional<std::string> get(std::string_view key, Millis timeout) override {
    return store_->get(prefix_ + std::string(key), timeout);
  }

 private:
  std::shared_ptr<Store> store_;
  const Addressed* addressed_ = dynamic_cast<const Addressed*>(store_.get());
  std::string prefix_;
};

}  // namespace

Store::~Store() = default;

std::shared_ptr<Store> abi3::memory_store() { return std::make_shared<MemoryStore>(); }

std::shared_ptr<Store> abi3::prefixed_store(std::shared_ptr<Store> store, std::string prefix) {
  if (!store) internal::reject("prefixed_store: the store is null");
  return std::make_shared<PrefixedStore>(std::move(store), std::move(prefix));
}

}  // namespace unisono
