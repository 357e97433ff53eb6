#include "bootstrap/clique_id.hpp"

#include <cstring>

#include "api/access.hpp"
#include "core/text.hpp"
#include "net/interface.hpp"

namespace unisono {
namespace {

constexpr std::array<char, 8> kMagic{'u', 'n', 'i', 's', 'o', 'n', 'o', 1};

// The rest of an id is zeros.
struct Contents {
  std::array<char, 8> magic;
  internal::JoinToken token;
  std::array<char, 64> hall;
};

Contents contents_of(const CliqueId& id) {
  Contents contents{};
  std::memcpy(&contents, internal::Access::bytes(id).data(), sizeof(contents));
  if (contents.magic != kMagic)
    internal::reject("this is no CliqueId. One rank makes it with CliqueId::create(), for all");
  return contents;
}

}  // namespace

CliqueId internal::id_of(const JoinToken& token, const std::optional<Address>& hall) {
  Contents contents{kMagic, token, {}};
  if (hall) hall->to_string().copy(contents.hall.data(), contents.hall.size() - 1);
  CliqueId id;
  std::memcpy(internal::Access::bytes(id).data(), &contents, sizeof(contents));
  return id;
}

internal::JoinToken internal::token_in(const CliqueId& id) { return contents_of(id).token; }

std::optional<internal::Address> internal::root_address_in(const CliqueId& id) {
  const auto hall = contents_of(id).hall;
  if (hall[0] == '\0') return std::nullopt;
  return Address::parse(std::string(hall.begin(), std::ranges::find(hall, '\0')));
}

CliqueId internal::derive_id(const std::string& job, const std::string& secret) {
  return id_of({digest("name\n" + job), digest("secret\n" + secret + '\n' + job)});
}

CliqueId CliqueId::create() {
  return internal::Interface::is_named() ? create_across_hosts()
                                         : id_of(internal::JoinToken::create());
}

CliqueId CliqueId::create_across_hosts() {
  internal::Address hall{internal::Interface::choose().number, 0};
  listen_on(hall);  // only to find a free port
  return id_of(internal::JoinToken::create(), hall);
}

CliqueId CliqueId::from_string(std::string_view text) {
  CliqueId id;
  if (!internal::from_hex(internal::trim(text), id.bytes_)) {
    throw Error(Code::invalid_argument, "a CliqueId is 256 hex digits, from CliqueId::to_string()");
  }
  internal::token_in(id);
  return id;
}

std::string CliqueId::to_string() const { return internal::to_hex(bytes_); }

}  // namespace unisono
