// Keys and ids of cliques. A clique is an ordered set of devices that form one group, with one rank
// for each device.
#pragma once

#include <array>
#include <compare>
#include <cstdint>
#include <functional>
#include <initializer_list>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <unisono/export.h>

namespace unisono::inline abi3 {

/// A device's number in the whole job. On the host platform, a device stands for one thread.
using DeviceId = std::int64_t;

/// Which devices form a clique, in rank order. Immutable, and totally ordered.
class UNISONO_API CliqueKey {
 public:
  /// Keys that differ in `tag` name separate cliques of the same devices, for work that runs at the
  /// same time. Throws `invalid_argument` unless there are 1 to 65,536 devices, none negative or
  /// repeated.
  explicit CliqueKey(std::vector<DeviceId> devices, std::int64_t tag = 0);
  CliqueKey(std::initializer_list<DeviceId> devices) : CliqueKey(std::vector(devices)) {}

  std::span<const DeviceId> devices() const noexcept { return devices_; }
  int size() const noexcept { return static_cast<int>(devices_.size()); }
  std::int64_t tag() const noexcept { return tag_; }

  /// The rank of `device`, or nothing if the device is not a member.
  std::optional<int> rank_of(DeviceId device) const noexcept;

  /// Such as "devices [2, 0]" or "devices [2, 0] tag 1".
  std::string to_string() const;

  auto operator<=>(const CliqueKey&) const = default;

 private:
  std::vector<DeviceId> devices_;
  std::int64_t tag_;
};

/// Identifies one group, like an ncclUniqueId, and holds the secret that ranks need to join it. One
/// rank creates the id and hands it to the others by any means. The type is trivially copyable, so
/// its bytes can be sent as they are. Threads may share an id.
class UNISONO_API CliqueId {
 public:
  /// A placeholder to receive into.
  CliqueId() = default;

  /// An id for ranks on one host. If UNISONO_INTERFACE is set, the same as create_across_hosts().
  static CliqueId create();
  /// An id for ranks on any hosts. Create it on the host of rank 0: the id names a port there, on
  /// which rank 0 will listen. Throws `system` if the host has no network.
  static CliqueId create_across_hosts();

  /// Reads what to_string() wrote. Throws `invalid_argument` on anything else.
  static CliqueId from_string(std::string_view text);
  std::string to_string() const;

  bool operator==(const CliqueId&) const = default;

 private:
  std::array<unsigned char, 128> bytes_{};
};

/// Gives every member of a clique the same id. The callback may run on a library thread. It may
/// wait, but must return in the end, because destroying the clique's communicators waits for it.
using CliqueIdCallback = std::function<CliqueId(const CliqueKey&)>;

}  // namespace unisono::inline abi3
