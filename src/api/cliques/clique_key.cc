// The public methods of CliqueKey.
#include <algorithm>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <unisono/clique.hpp>

#include "core/errors.hpp"
#include "core/repeat.hpp"

namespace unisono {

CliqueKey::CliqueKey(std::vector<DeviceId> devices, int64_t tag)
    : devices_(std::move(devices)), tag_(tag) {
  using internal::reject;
  if (devices_.empty() || devices_.size() > internal::kMaxRanks) {
    reject("a CliqueKey has 1 to {} devices, not {}", internal::kMaxRanks, devices_.size());
  }
  std::vector<DeviceId> sorted = devices_;
  const std::optional<DeviceId> twice = internal::find_repeat(sorted);
  if (sorted[0] < 0) reject("a CliqueKey has the negative device {}", sorted[0]);
  if (twice) reject("a CliqueKey lists device {} twice", *twice);
}

std::optional<int> CliqueKey::rank_of(DeviceId device) const noexcept {
  const auto found = std::ranges::find(devices_, device);
  if (found == devices_.end()) return std::nullopt;
  return static_cast<int>(found - devices_.begin());
}

std::string CliqueKey::to_string() const {
  return fmt::format("devices [{}]{}", fmt::join(devices_, ", "),
                     tag_ == 0 ? "" : fmt::format(" tag {}", tag_));
}

}  // namespace unisono
