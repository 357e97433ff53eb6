// All of the library's cryptography, which is OpenSSL's: a keyed hash, and TLS 1.3 with a
// pre-shared key.
#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "core/token.hpp"
#include "net/socket.hpp"

struct ssl_st;

namespace unisono::internal {

// The first 128 bits of HMAC-SHA256.
Token keyed_digest(std::string_view key, std::string_view text);

// A TLS session over a ByteStream, which each call is given. A fault in the peer's records breaks
// the stream.
class Tls {
 public:
  // What a record adds to its plain text.
  static constexpr size_t kRecordOverhead = 22;

  Tls(const Token& key, bool is_client);
  Tls(const Tls&) = delete;
  Tls& operator=(const Tls&) = delete;

  // Returns whether the handshake is complete.
  bool shake_hands(ByteStream& stream);

  // As in ByteStream. Bytes count as written only once the kernel has their records. So a write
  // that returns 0 must be repeated with the same leading bytes.
  size_t read(ByteStream& stream, std::span<iovec> parts);
  size_t write(ByteStream& stream, std::span<iovec> parts);

 private:
  struct Callbacks;

  bool succeeded(int status);
  bool flush();

  Token key_;
  std::unique_ptr<ssl_st, void (*)(ssl_st*)> session_;
  ByteStream* stream_ = nullptr;
  std::string records_;  // that the kernel has taken up to `flushed_`
  size_t flushed_ = 0;
  size_t plain_bytes_ = 0;  // in `records_`
  size_t records_under_key_ = 0;
};

}  // namespace unisono::internal
