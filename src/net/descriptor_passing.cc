// Sends and receives a descriptor over a Unix socket, with SCM_RIGHTS.
#include "net/descriptor_passing.hpp"

#include <sys/socket.h>

#include <array>
#include <cstring>

#include "core/errors.hpp"

namespace unisono::internal {
namespace {

// A sendmsg() or recvmsg() message that holds the inbox's secret and one descriptor.
struct DescriptorMessage {
  explicit DescriptorMessage(const Token& text = {}) : secret(text) {
    header.msg_iov = &data;
    header.msg_iovlen = 1;
    header.msg_control = control.data();
    header.msg_controllen = CMSG_LEN(sizeof(int));  // so no second descriptor is ever opened
  }
  DescriptorMessage(const DescriptorMessage&) = delete;
  DescriptorMessage& operator=(const DescriptorMessage&) = delete;

  Token secret;
  iovec data{secret.data(), secret.size()};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  msghdr header{};
};

}  // namespace

Fd Inbox::collect() const {
  while (const Fd sender = accept_client(listener_)) {
    DescriptorMessage message;
    if (recvmsg(sender.get(), &message.header, MSG_CMSG_CLOEXEC) <= 0) continue;
    const cmsghdr* rights = CMSG_FIRSTHDR(&message.header);
    if (rights == nullptr || rights->cmsg_type != SCM_RIGHTS) continue;
    int number = -1;
    std::memcpy(&number, CMSG_DATA(rights), sizeof(number));
    if (Fd descriptor(number); same_secret(message.secret, token_.secret)) return descriptor;
  }
  return {};
}

void deliver(const JoinToken& inbox, const Fd& descriptor) {
  const Fd socket = connect_to(inbox.name).socket;
  if (!socket) return;
  DescriptorMessage message(inbox.secret);
  cmsghdr* rights = CMSG_FIRSTHDR(&message.header);
  rights->cmsg_level = SOL_SOCKET;
  rights->cmsg_type = SCM_RIGHTS;
  rights->cmsg_len = CMSG_LEN(sizeof(int));
  const int number = descriptor.get();
  std::memcpy(CMSG_DATA(rights), &number, sizeof(number));
  if (sendmsg(socket.get(), &message.header, MSG_NOSIGNAL) < 0 && errno != EPIPE &&
      errno != ECONNRESET) {
    throw os_error("cannot send to another rank");
  }
}

void require_delivered(const Fd& descriptor) {
  if (!descriptor)
    throw Error(Code::system, "the shared memory did not arrive. Is ulimit -n too low?");
}

}  // namespace unisono::internal
