// Writes and parses the frames of a TcpStream.
#include "multihost/transport/tcp_stream.hpp"

#include "net/wire.hpp"

namespace unisono::internal {
namespace {

// A longer write would leave the peer's data unread, and its own out of the cache, for too long.
constexpr size_t kMostBytesInAWrite = 512 << 10;
// Reading ahead saves a system call for a short frame, and costs a long one a copy of this much.
constexpr size_t kReadAheadBytes = 33 << 10;

}  // namespace

Mark TcpStream::enqueue(Send frame) {
  queued_ += sizeof(Header) + frame.header.bytes;
  if (!cannot_send_ && !has_said_goodbye_) sends_.push_back(std::move(frame));
  if (can_write()) write();
  return queued_;
}

Mark TcpStream::send(ConstBytes data, Piece piece) {
  return enqueue({{data.size(), kBulk, piece}, {data}});
}

Mark TcpStream::send_message(ConstBytes head, ConstBytes body) {
  const Mark mark = enqueue({{head.size() + body.size(), kMessage}, {head, body}});
  if (!has_sends() || has_said_goodbye_) return mark;
  Send& waiting = sends_.back();
  const auto cause = caught([&] {
    for (const ConstBytes part : waiting.parts)
      waiting.copy.insert(waiting.copy.end(), part.begin(), part.end());
  });
  waiting.parts = {waiting.copy};
  if (!cause) return mark;
  cannot_send_ = true;
  throw Error(*cause);
}

// The connection stays open, or the peer would take this rank for dead.
void TcpStream::withdraw() {
  const auto is_bulk = [](const Send& frame) { return frame.header.kind == kBulk; };
  cannot_send_ |= std::ranges::any_of(sends_, is_bulk);
  if (cannot_send_) sends_.clear();
}

void TcpStream::say_goodbye() {
  if (!connection_) return;
  enqueue({{0, kGoodbye}, {}});
  has_said_goodbye_ = true;
}

// A peer that has gone needs nothing more.
Backlog TcpStream::backlog() const {
  if (!connection_ || ending_ || !connection_->can_write()) return {};
  uint64_t bytes = connection_->flow().unacknowledged;
  if (has_sends()) {
    for (const Send& frame : sends_) bytes += sizeof(Header) + frame.header.bytes;
    bytes -= front_written_;
  }
  const uint64_t goodbye =
      sizeof(Header) + (connection_->is_encrypted() ? Tls::kRecordOverhead : 0);
  const uint64_t notices = has_said_goodbye_ ? std::min(bytes, goodbye) : 0;
  return {bytes - notices, notices};
}

bool TcpStream::advance(OnMessage on_message) {
  bool moved = can_write() && write();
  if (has_unparsed_) moved |= parse(on_message);
  if (!can_read() || !read()) return moved;
  parse(on_message);
  return true;
}

bool TcpStream::write() {
  std::array<iovec, 48> parts;
  size_t count = 0;
  size_t total = 0;
  size_t skip = front_written_;
  for (const Send& frame : sends_) {
    for (const ConstBytes whole : {as_wire(frame.header), frame.parts[0], frame.parts[1]}) {
      const ConstBytes part = window(whole, skip, kMostBytesInAWrite - total);
      skip -= std::min(skip, whole.size());
      if (part.empty()) continue;
      parts.at(count++) = {const_cast<std::byte*>(part.data()), part.size()};
      total += part.size();
    }
    if (count + 3 > parts.size() || total == kMostBytesInAWrite) break;
  }
  const size_t written = connection_->write(std::span(parts).first(count));
  if (written == 0) {
    cannot_send_ = !connection_->can_write();
    return is_writable_ = false;
  }
  sent_ += written;
  front_written_ += written;
  while (!sends_.empty() && front_written_ >= sizeof(Header) + sends_.front().header.bytes) {
    front_written_ -= sizeof(Header) + sends_.front().header.bytes;
    sends_.pop_front();
  }
  return true;
}

// Within a bulk frame, reads only as far as the next header, since more bulk data usually follows.
bool TcpStream::read() {
  if (parsed_ != 0) std::memmove(buffer_.data(), buffer_.data() + parsed_, filled_ - parsed_);
  filled_ -= std::exchange(parsed_, 0);
  const size_t room = bulk_left_ != 0 ? sizeof(Header) : std::max(kReadAheadBytes, message_bytes_);
  if (buffer_.size() < room) buffer_.resize(room);

  std::array<iovec, 2> parts{{{bulk_left_ != 0 ? destination() : nullptr, bulk_left_},
                              {buffer_.data() + filled_, room - filled_}}};
  const size_t length = connection_->read(std::span(parts).subspan(bulk_left_ != 0 ? 0 : 1));
  if (length == 0) {
    if (connection_->end() == ByteStream::End::none) return is_readable_ = false;
    ending_ = connection_->end() == ByteStream::End::orderly && connection_->is_direct()
                  ? Ending::closed
                  : Ending::broken;
    return true;
  }

  const size_t direct = std::min<size_t>(length, bulk_left_);
  if (direct != 0) note_received(direct);
  filled_ += length - direct;
  return true;
}

std::byte* TcpStream::destination() const {
  return receives_.place(arriving_.piece, arriving_.bytes) + (arriving_.bytes - bulk_left_);
}

void TcpStream::note_received(size_t bytes) {
  bulk_left_ -= bytes;
  receives_.note_filled(arriving_.piece, bytes, bulk_left_ == 0);
}

bool TcpStream::parse(OnMessage on_message) {
  has_unparsed_ = false;
  const size_t start = parsed_;
  while (true) {
    ConstBytes rest(buffer_.data() + parsed_, filled_ - parsed_);
    if (bulk_left_ != 0) {
      if (!receives_.has(arriving_.piece)) break;
      rest = window(rest, 0, bulk_left_);
      if (rest.empty()) break;
      std::memcpy(destination(), rest.data(), rest.size());
      parsed_ += rest.size();
      note_received(rest.size());
      continue;
    }
    if (rest.size() < sizeof(Header)) break;
    const auto header = take<Header>(rest);
    if (header.kind != kMessage) {
      parsed_ += sizeof(Header);
      arriving_ = header;
      bulk_left_ = header.bytes;
      if (header.kind == kBulk) continue;
      connection_->acknowledge_now();
      ending_ = Ending::left;
      break;
    }
    if (header.bytes > kMaxMessageBytes)
      throw Error(Code::system, "a message from another host is too long");
    message_bytes_ = sizeof(Header) + header.bytes;
    if (rest.size() < header.bytes) break;
    parsed_ += std::exchange(message_bytes_, 0);
    on_message(rest.first(header.bytes));
  }
  return parsed_ != start;
}

}  // namespace unisono::internal
