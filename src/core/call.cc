// The name of a call in error messages.
#include "core/call.hpp"

#include <fmt/format.h>

namespace unisono::internal {

std::string name_call(Collective collective, uint64_t number) {
  return fmt::format("{} #{}", shape_of(collective).name, number);
}

}  // namespace unisono::internal
