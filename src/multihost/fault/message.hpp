// One message on a socket that never blocks: a secret, a length and a body.
#pragma once

#include <string>
#include <string_view>

#include "core/token.hpp"
#include "os/handles.hpp"

namespace unisono::internal {

enum class Delivery { under_way, whole, broken };

class OutgoingLetter {
 public:
  OutgoingLetter(const Token& secret, std::string_view body);

  Delivery write_to(const Fd& socket);

 private:
  std::string bytes_;
  size_t written_ = 0;
};

// It keeps nothing from a sender without the secret, and only as much as has arrived.
class IncomingLetter {
 public:
  // Room for the contacts of the largest communicator.
  static constexpr size_t kMostBytes = 256 << 20;

  explicit IncomingLetter(const Token& secret) : secret_(secret) {}

  Delivery read_from(const Fd& socket);

  // The same for bytes at hand, which are at most `missing()`.
  Delivery append(std::string_view bytes);
  size_t missing() const;

  bool has_shown_secret() const { return !head_is_open_; }
  const std::string& body() const { return bytes_; }

 private:
  Token secret_;
  std::string bytes_;
  bool head_is_open_ = true;
  size_t length_ = 0;
};

}  // namespace unisono::internal
