#include "api/clique_id.hpp"

#include <cstring>

#include "api/access.hpp"
#include "base/text.hpp"

namespace unisono {
namespace {

constexpr std::array<char, 8> kMagic{'u', 'n', 'i', 's', 'o', 'n', 'o', 1};

// The rest of an id is zeros.
struct Contents {
  std::array<char, 8> magic;
  internal::Invitation invitation;
};

CliqueId id_of(const internal::Invitation& invitation) {
  const Contents contents{kMagic, invitation};
  CliqueId id;
  std::memcpy(internal::Access::bytes(id).data(), &contents, sizeof(contents));
  return id;
}

}  // namespace

internal::Invitation internal::invitation_in(const CliqueId& id) {
  Contents contents{};
  std::memcpy(&contents, Access::bytes(id).data(), sizeof(contents));
  if (contents.magic != kMagic) {
    throw Error(Code::invalid_argument,
                "this is no CliqueId. One rank makes it with CliqueId::create(), for all");
  }
  return contents.invitation;
}

CliqueId internal::derive_id(const std::string& job, const std::string& secret) {
  return id_of({digest("name\n" + job), digest("secret\n" + secret + '\n' + job)});
}

CliqueId CliqueId::create() { return id_of(internal::Invitation::create()); }

CliqueId CliqueId::from_string(std::string_view text) {
  CliqueId id;
  if (!internal::from_hex(internal::trim(text), id.bytes_)) {
    throw Error(Code::invalid_argument, "a CliqueId is 256 hex digits, from CliqueId::to_string()");
  }
  internal::invitation_in(id);
  return id;
}

std::string CliqueId::to_string() const { return internal::to_hex(bytes_); }

}  // namespace unisono
