// The C interface: stores.
#include "api/c/handles.hpp"
#include "core/deadline.hpp"
#include "store/common.hpp"

using namespace unisono;
using namespace unisono::internal;

namespace {

class CustomStore final : public Store {
 public:
  CustomStore(unisono_store_set_fn setter, unisono_store_get_fn getter, void* user)
      : set_(setter), get_(getter), user_(user) {}

  // Keys and values are passed null-terminated, for stores that want C strings.
  void set(std::string_view key, std::string_view value, Millis timeout) override {
    check("set", set_(user_, std::string(key).c_str(), key.size(), std::string(value).c_str(),
                      value.size(), timeout.count()));
  }

  std::optional<std::string> get(std::string_view key, Millis timeout) override {
    unisono_value found;
    check("get", get_(user_, std::string(key).c_str(), key.size(), &found, timeout.count()));
    return std::move(found.value);
  }

 private:
  static void check(const char* function, unisono_status status) {
    if (status == UNISONO_OK) return;
    const bool known = status > UNISONO_OK && status <= UNISONO_SYSTEM;
    throw Error(known ? static_cast<Code>(status - 1) : Code::system,
                fmt::format("the store's {} function returned {} ({})", function, status,
                            unisono_status_name(status)));
  }

  unisono_store_set_fn set_;
  unisono_store_get_fn get_;
  void* user_;
};

}  // namespace

unisono_status unisono_value_assign(unisono_value* value, const char* data, size_t bytes) {
  return guarded([&] {
    const std::string_view text(bytes == 0 ? "" : required(data, "data"), bytes);
    check_entry({}, text);
    required(value, "value")->value = text;
  });
}

unisono_status unisono_custom_store(unisono_store_set_fn set, unisono_store_get_fn get, void* user,
                                    unisono_store** store) {
  return create(store, "store", [&] {
    return std::make_shared<CustomStore>(required(set, "set"), required(get, "get"), user);
  });
}

unisono_status unisono_memory_store(unisono_store** store) {
  return create(store, "store", memory_store);
}

unisono_status unisono_file_store(const char* directory, unisono_store** store) {
  return create(store, "store", [&] { return file_store(required(directory, "directory")); });
}

unisono_status unisono_tcp_store(const char* address, const char* token, unisono_store** store) {
  return create(store, "store",
                [&] { return tcp_store(required(address, "address"), required(token, "token")); });
}

unisono_status unisono_prefixed_store(const unisono_store* inner, const char* prefix,
                                      unisono_store** store) {
  return create(store, "store", [&] {
    return prefixed_store(required(inner, "inner")->value, required(prefix, "prefix"));
  });
}

void unisono_store_destroy(unisono_store* store) { delete store; }

unisono_status unisono_store_server_create(const char* address, const char* token,
                                           unisono_store_server** server) {
  return create(server, "server", [&] {
    return TcpStoreServer(address != nullptr ? address : "127.0.0.1:0",
                          token != nullptr ? token : "");
  });
}

const char* unisono_store_server_address(const unisono_store_server* server) {
  return server != nullptr ? server->value.address().c_str() : nullptr;
}

const char* unisono_store_server_token(const unisono_store_server* server) {
  return server != nullptr ? server->value.token().c_str() : nullptr;
}

void unisono_store_server_destroy(unisono_store_server* server) { delete server; }
