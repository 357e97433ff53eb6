// Key-value stores, through which ranks find each other. After `connect`, nothing needs the store.
#pragma once

#include <chrono>
#include <cstddef>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include <unisono/export.h>

namespace unisono::inline abi3 {

/// Implement this to connect through a service of your own. Both methods must be thread-safe, and
/// throw `timeout` if the service cannot be reached in time: `connect` then tries again until its
/// own deadline.
class UNISONO_API Store {
 public:
  static constexpr std::size_t max_key_bytes = 1 << 10;
  static constexpr std::size_t max_value_bytes = 16 << 20;

  Store() = default;
  Store(const Store&) = delete;
  Store& operator=(const Store&) = delete;
  virtual ~Store();

  /// Stores `value` under `key`, replacing any earlier value. Both may hold any bytes. The
  /// library's stores throw `invalid_argument` past max_key_bytes or max_value_bytes.
  virtual void set(std::string_view key, std::string_view value,
                   std::chrono::milliseconds timeout) = 0;

  /// The value under `key`, or nothing if none appears within `timeout`. Your own implementation
  /// may return nothing at once.
  virtual std::optional<std::string> get(std::string_view key,
                                         std::chrono::milliseconds timeout) = 0;

  /// Whether nobody outside the job can read or write the store, or overhear it. Only then does the
  /// job's key travel through it. Otherwise hosts need UNISONO_TOKEN, or the same key file.
  virtual bool is_private() const { return false; }
};

/// A store for the threads of this process.
UNISONO_API std::shared_ptr<Store> memory_store();

/// A store in `directory`, which is created if missing, for the user alone. Its files stay
/// until the user removes them. Throws `system` if it cannot be made, read or written.
UNISONO_API std::shared_ptr<Store> file_store(const std::filesystem::path& directory);

/// A client of the TcpStoreServer at "host:port". It connects at first use. A malformed address
/// or a wrong token is `invalid_argument`.
UNISONO_API std::shared_ptr<Store> tcp_store(std::string_view address, std::string token);

/// A view of `store` that puts `prefix` before each key. Groups that connect through one store at
/// the same time each need their own prefix. A null `store` is `invalid_argument`.
UNISONO_API std::shared_ptr<Store> prefixed_store(std::shared_ptr<Store> store, std::string prefix);

/// Serves a store over TCP from a thread of its own, for as long as it lives. A client must prove
/// that it knows the token, which never travels. Its const methods are thread-safe.
class UNISONO_API TcpStoreServer {
 public:
  /// "[::]:port" stands for every address, of both families. Port 0 picks a free port, and an empty
  /// token a random one. Throws `system` if it cannot listen.
  explicit TcpStoreServer(std::string_view address = "127.0.0.1:0", std::string token = "");
  TcpStoreServer(const TcpStoreServer&) = delete;
  TcpStoreServer& operator=(const TcpStoreServer&) = delete;
  ~TcpStoreServer();

  /// The two arguments for tcp_store().
  const std::string& address() const noexcept;
  const std::string& token() const noexcept;

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace unisono::inline abi3
