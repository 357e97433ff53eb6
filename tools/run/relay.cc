#include "run/relay.hpp"

#include <unistd.h>

#include <array>
#include <cerrno>

#include "net/socket.hpp"
#include "run/children.hpp"

namespace unisono::tools {
namespace {

constexpr size_t kLongestLine = 1 << 20;  // a longer line is split

bool write_all(int target, std::string_view text) {
  while (!text.empty()) {
    const ssize_t written = write(target, text.data(), text.size());
    if (written < 0 && errno != EAGAIN) return false;
    pollfd room{target, POLLOUT, 0};
    if (written < 0) internal::poll_for({&room, 1}, std::chrono::minutes(1));
    if (written > 0) text.remove_prefix(written);
  }
  return true;
}

}  // namespace

internal::Fd Relay::add(std::string prefix, int target) {
  Pipe pipe;
  streams_.push_back({std::move(pipe.reader), std::move(prefix), target});
  return std::move(pipe.writer);
}

void Relay::run() {
  while (!streams_.empty()) {
    std::vector<pollfd> watched;
    watched.reserve(streams_.size());
    for (const Stream& stream : streams_) watched.push_back({stream.source.get(), POLLIN, 0});
    internal::poll_for(watched, std::chrono::minutes(1));
    for (size_t i = 0; i < streams_.size(); ++i) {
      if (watched[i].revents != 0 && !pass_on(streams_[i])) streams_[i].source = {};
    }
    std::erase_if(streams_, [](const Stream& stream) { return !stream.source; });
  }
}

// Returns false once the rank's pipe or our own output has closed. If the reader of our output has
// gone, the rank then gets a broken pipe too.
bool Relay::pass_on(Stream& stream) {
  std::array<char, 1 << 16> buffer;
  const ssize_t got = read(stream.source.get(), buffer.data(), sizeof(buffer));
  std::string& text = stream.partial;
  if (got > 0) text.append(buffer.data(), got);
  const bool is_open = text.empty() ? stream.last != '\n' : !text.ends_with('\n');
  if (is_open && (got <= 0 || text.size() > kLongestLine)) text += '\n';
  const size_t whole = text.rfind('\n') + 1;
  const bool is_bar =
      text.find('\r', whole) != std::string::npos || (whole == 0 && stream.last != '\n');
  const size_t ready = is_bar ? text.size() : whole;

  std::string lines;
  for (Stream& other : streams_) {
    if (ready != 0 && &other != &stream && other.target == stream.target &&
        std::exchange(other.last, '\n') != '\n')
      lines += '\n';
  }
  for (const char c : std::string_view(text).substr(0, ready)) {
    if (c != '\r' && (stream.last == '\n' || (stream.last == '\r' && c != '\n')))
      lines += stream.prefix;
    lines += stream.last = c;
  }
  text.erase(0, ready);
  return write_all(stream.target, lines) && got > 0;
}

}  // namespace unisono::tools
