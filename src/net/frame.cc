// Encoding frames, and reading and writing them without blocking.
#include "net/frame.hpp"

#include <algorithm>
#include <bit>
#include <cstring>

namespace unisono::internal {
namespace {

constexpr uint32_t kFrameMagic = 0x32'53'6e'55;  // "UnS2"

struct FrameHeader {
  uint32_t magic;
  Frame::Kind kind;
  uint32_t argument;
  uint32_t key_bytes;
  uint32_t value_bytes;
};
static_assert(std::endian::native == std::endian::little && sizeof(FrameHeader) == 20);

}  // namespace

std::string Frame::encode() const {
  const FrameHeader header{kFrameMagic, kind, argument, static_cast<uint32_t>(key.size()),
                           static_cast<uint32_t>(value.size())};
  return std::string(reinterpret_cast<const char*>(&header), sizeof(header)) + key + value;
}

void FrameStream::send(const Frame& frame) {
  outgoing_ += frame.encode();
  flush();
}

std::optional<Frame> FrameStream::receive(Millis longest) {
  for (Deadline idle(longest);;) {
    std::optional<Frame> frame = receive_now();
    if (frame || has_ended_ || longest == Millis(0)) return frame;
    pollfd watched = poll_request();
    if (poll_for({&watched, 1}, idle.left(std::chrono::minutes(1)))) {
      idle.restart();
    } else if (idle.expired()) {
      return std::nullopt;
    }
  }
}

std::optional<Frame> FrameStream::receive_now() {
  flush();
  FrameHeader header{};
  if (proof_ != Connection::Proof::given || !fill(sizeof(header))) return std::nullopt;
  std::memcpy(&header, incoming_.data(), sizeof(header));
  has_ended_ = header.magic != kFrameMagic || header.kind > Frame::Kind::message ||
               header.key_bytes > Frame::kMaxKeyBytes || header.value_bytes > max_value_bytes_;
  const size_t value_at = sizeof(header) + header.key_bytes;
  if (!fill(value_at + header.value_bytes)) return std::nullopt;
  const std::string whole = std::exchange(incoming_, {});
  return Frame{header.kind, whole.substr(sizeof(header), header.key_bytes), whole.substr(value_at),
               header.argument};
}

bool FrameStream::fill(size_t bytes) {
  constexpr size_t kStep = 64 << 10;
  while (!has_ended_ && incoming_.size() < bytes) {
    const size_t had = incoming_.size();
    incoming_.resize(std::min(bytes, had + kStep));
    iovec room{&incoming_[had], incoming_.size() - had};
    const size_t got = connection_.read({&room, 1});
    incoming_.resize(had + got);
    if (got != 0) continue;
    has_ended_ = connection_.end() != ByteStream::End::none;
    return false;
  }
  return !has_ended_;
}

void FrameStream::flush() {
  proof_ = connection_.prove();
  has_ended_ |= proof_ > Connection::Proof::given;
  if (proof_ == Connection::Proof::pending) return;
  while (!has_ended_ && connection_.can_write() && sent_ < outgoing_.size()) {
    iovec rest{&outgoing_[sent_], outgoing_.size() - sent_};
    const size_t written = connection_.write({&rest, 1});
    if (written == 0 && connection_.can_write()) return;
    sent_ += written;
  }
  std::string().swap(outgoing_);
  sent_ = 0;
}

}  // namespace unisono::internal
