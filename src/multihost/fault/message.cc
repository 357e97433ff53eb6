#include "multihost/fault/message.hpp"

#include <sys/socket.h>

#include <cerrno>

#include "net/wire.hpp"

namespace unisono::internal {
namespace {

struct LetterHead {
  Token secret;
  uint64_t length;
};

Delivery after_short_transfer(ssize_t result) {
  return result < 0 && (errno == EAGAIN || errno == EINTR) ? Delivery::under_way : Delivery::broken;
}

}  // namespace

OutgoingLetter::OutgoingLetter(const Token& secret, std::string_view body)
    : bytes_(encode(LetterHead{secret, body.size()}).append(body)) {}

Delivery OutgoingLetter::write_to(const Fd& socket) {
  while (written_ < bytes_.size()) {
    const ssize_t sent =
        send(socket.get(), bytes_.data() + written_, bytes_.size() - written_, MSG_NOSIGNAL);
    if (sent <= 0) return after_short_transfer(sent);
    written_ += sent;
  }
  return Delivery::whole;
}

size_t IncomingLetter::missing() const {
  return (head_is_open_ ? sizeof(LetterHead) : length_) - bytes_.size();
}

Delivery IncomingLetter::append(std::string_view bytes) {
  bytes_ += bytes;
  if (head_is_open_ && missing() == 0) {
    const auto head = decode<LetterHead>(bytes_);
    if (!same_secret(head.secret, secret_) || head.length > kMostBytes) return Delivery::broken;
    head_is_open_ = false;
    length_ = head.length;
    bytes_.clear();
  }
  return missing() == 0 ? Delivery::whole : Delivery::under_way;
}

Delivery IncomingLetter::read_from(const Fd& socket) {
  std::array<char, 16 << 10> chunk{};
  while (true) {
    const ssize_t length = recv(socket.get(), chunk.data(), std::min(chunk.size(), missing()), 0);
    if (length <= 0) return after_short_transfer(length);
    const Delivery state = append({chunk.data(), static_cast<size_t>(length)});
    if (state != Delivery::under_way) return state;
  }
}

}  // namespace unisono::internal
