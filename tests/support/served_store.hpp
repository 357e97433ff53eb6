#pragma once

#include <unistd.h>

#include <array>
#include <string>

#include <unisono/store.hpp>

#include "support/child.hpp"

namespace unisono::test {

// A TCP store served by another process, for tests that fork: ThreadSanitizer cannot follow a child
// whose parent had threads.
class ServedStore {
 public:
  static constexpr const char* kToken = "secret";

  ServedStore()
      : server_([this] {
          const TcpStoreServer server("127.0.0.1:0", kToken);
          server.address().copy(address_->data(), address_->size() - 1);
          listening_.open();
          while (true) pause();
        }) {
    listening_.await();
  }
  ServedStore(const ServedStore&) = delete;
  ServedStore& operator=(const ServedStore&) = delete;
  ~ServedStore() { server_.kill(); }

  std::string address() const { return address_->data(); }
  std::shared_ptr<Store> open() const { return tcp_store(address(), kToken); }

 private:
  Shared<std::array<char, 64>> address_;
  Gate listening_;
  Child server_;
};

}  // namespace unisono::test
