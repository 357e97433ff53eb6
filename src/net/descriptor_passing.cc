#include "net/descriptor_passing.hpp"

namespace unisono::internal {

Fd Inbox::collect() const {
  while (const Fd caller = accept_own_user(listener_)) {
    Token secret{};
    Fd parcel;
    if (receive_message(caller, secret, &parcel) == Reception::whole &&
        same_secret(secret, token_.secret)) {
      return parcel;
    }
  }
  return {};
}

void deliver(const JoinToken& inbox, const Fd& parcel) {
  if (const Fd socket = call_at(inbox.name)) send_message(socket, inbox.secret, parcel);
}

}  // namespace unisono::internal
