// Words the error of a shrink whose callers name different ranks as gone.
#include "core/gone_list.hpp"

#include <fmt/format.h>

#include "core/errors.hpp"
#include "core/text.hpp"

namespace unisono::internal {

Error GoneList::conflict_error(const GoneList& other) const {
  if (other.names(caller)) {
    return {Code::aborted,
            fmt::format("shrink: rank {} named rank {} as gone, and goes on without it",
                        other.caller, caller),
            {caller}};
  }
  const auto describe = [](const GoneList& list) {
    return fmt::format("rank {} named {} as gone", list.caller,
                       list.ranks.empty() ? "no rank" : name_ranks(list.ranks));
  };
  const GoneList& low = caller < other.caller ? *this : other;
  const GoneList& high = caller < other.caller ? other : *this;
  return {Code::mismatch,
          fmt::format("shrink: {}, but {}. All callers must name the same ranks", describe(low),
                      describe(high)),
          {low.caller, high.caller}};
}

}  // namespace unisono::internal
