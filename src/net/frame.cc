// Encoding frames, and reading and writing them without blocking.
#include "net/frame.hpp"

#include <sys/socket.h>

#include <algorithm>
#include <bit>
#include <cerrno>
#include <cstring>

namespace unisono::internal {
namespace {

constexpr uint32_t kFrameMagic = 0x31'53'6e'55;  // "UnS1"

struct FrameHeader {
  uint32_t magic;
  Frame::Kind kind;
  uint32_t argument;
  uint32_t key_bytes;
  uint32_t value_bytes;
};
static_assert(std::endian::native == std::endian::little && sizeof(FrameHeader) == 20);

bool would_block() { return errno == EAGAIN || errno == EINTR; }

}  // namespace

std::string Frame::encode() const {
  const FrameHeader header{kFrameMagic, kind, argument, static_cast<uint32_t>(key.size()),
                           static_cast<uint32_t>(value.size())};
  return std::string(reinterpret_cast<const char*>(&header), sizeof(header)) + key + value;
}

std::optional<Frame> FrameStream::receive(size_t longest_value) {
  FrameHeader header{};
  if (!fill(sizeof(header))) return std::nullopt;
  std::memcpy(&header, incoming_.data(), sizeof(header));
  if (header.magic != kFrameMagic || header.kind > Frame::Kind::message ||
      header.key_bytes > Frame::kMaxKeyBytes || header.value_bytes > longest_value) {
    broken_ = true;
  }
  const size_t value_at = sizeof(header) + header.key_bytes;
  if (!fill(value_at + header.value_bytes)) return std::nullopt;
  const std::string whole = std::exchange(incoming_, {});
  return Frame{header.kind, whole.substr(sizeof(header), header.key_bytes), whole.substr(value_at),
               header.argument};
}

bool FrameStream::fill(size_t bytes) {
  constexpr size_t kStep = 64 << 10;
  while (!broken_ && incoming_.size() < bytes) {
    const size_t had = incoming_.size();
    incoming_.resize(std::min(bytes, had + kStep));
    const ssize_t got = recv(socket_.get(), &incoming_[had], incoming_.size() - had, 0);
    broken_ = got == 0 || (got < 0 && !would_block());
    incoming_.resize(had + std::max<ssize_t>(got, 0));
    if (got < 0) return false;
  }
  return !broken_;
}

void FrameStream::flush() {
  while (!broken_ && sent_ < outgoing_.size()) {
    const ssize_t sent =
        send(socket_.get(), &outgoing_[sent_], outgoing_.size() - sent_, MSG_NOSIGNAL);
    if (sent < 0 && would_block()) return;
    if (sent < 0) break;
    sent_ += sent;
  }
  std::string().swap(outgoing_);
  sent_ = 0;
}

}  // namespace unisono::internal
