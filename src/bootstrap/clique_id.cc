// The byte layout of a CliqueId, and its public methods.
#include "bootstrap/clique_id.hpp"

#include <bit>
#include <cstring>

#include "core/errors.hpp"
#include "core/text.hpp"
#include "net/interface.hpp"

namespace unisono {
namespace {

constexpr std::array<char, 8> kMagic{'u', 'n', 'i', 's', 'o', 'n', 'o', 1};

using IdBytes = std::array<unsigned char, sizeof(CliqueId)>;

// The first bytes of a CliqueId. The remaining bytes are zero.
struct Contents {
  std::array<char, 8> magic;
  internal::JoinToken token;
  std::array<char, 64> root_address;
};

Contents contents_of(const CliqueId& id) {
  Contents contents{};
  std::memcpy(&contents, std::bit_cast<IdBytes>(id).data(), sizeof(contents));
  if (contents.magic != kMagic)
    internal::reject("this is no CliqueId. One rank makes it with CliqueId::create(), for all");
  return contents;
}

}  // namespace

CliqueId internal::id_of(const JoinToken& token, const std::optional<Address>& root_address) {
  Contents contents{kMagic, token, {}};
  if (root_address)
    root_address->to_string().copy(contents.root_address.data(), contents.root_address.size() - 1);
  IdBytes bytes{};
  std::memcpy(bytes.data(), &contents, sizeof(contents));
  return std::bit_cast<CliqueId>(bytes);
}

internal::JoinToken internal::token_in(const CliqueId& id) { return contents_of(id).token; }

std::optional<internal::Address> internal::root_address_in(const CliqueId& id) {
  const auto root_address = contents_of(id).root_address;
  if (root_address[0] == '\0') return std::nullopt;
  return Address::parse(std::string(root_address.begin(), std::ranges::find(root_address, '\0')));
}

CliqueId internal::derive_id(const std::string& job, const std::string& secret) {
  return id_of({digest("name\n" + job), digest("secret\n" + secret + '\n' + job)});
}

CliqueId CliqueId::create() {
  return internal::Interface::is_named() ? create_across_hosts()
                                         : id_of(internal::JoinToken::create());
}

CliqueId CliqueId::create_across_hosts() {
  internal::Address root_address{internal::Interface::choose().ip, 0};
  listen_on(root_address);  // only to find a free port
  return id_of(internal::JoinToken::create(), root_address);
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
