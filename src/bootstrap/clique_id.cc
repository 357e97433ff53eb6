// The byte layout of a CliqueId, and its public methods.
#include "bootstrap/clique_id.hpp"

#include <bit>

#include "core/errors.hpp"
#include "core/text.hpp"
#include "net/interface.hpp"

namespace unisono {
namespace {

constexpr std::array<char, 8> kMagic{'u', 'n', 'i', 's', 'o', 'n', 'o', 2};

struct Contents {
  std::array<char, 8> magic;
  internal::JoinToken token;
  uint16_t is_from_a_store;
  uint16_t port;
  std::array<char, 84> ips;  // each is its length, and then what pack_ip() gives
};

Contents contents_of(const CliqueId& id) {
  const auto contents = std::bit_cast<Contents>(id);
  if (contents.magic != kMagic)
    internal::reject("this is no CliqueId. One rank makes it with CliqueId::create(), for all");
  return contents;
}

}  // namespace

CliqueId internal::id_of(const JoinToken& token, std::span<const Address> root) {
  Contents contents{kMagic, token, 0, root.empty() ? uint16_t{0} : root[0].port, {}};
  std::string ips;
  for (const Address& address : root) {
    const std::string ip = pack_ip(address.host);
    if (ips.size() + ip.size() < contents.ips.size()) ips += static_cast<char>(ip.size()) + ip;
  }
  std::ranges::copy(ips, contents.ips.begin());
  return std::bit_cast<CliqueId>(contents);
}

internal::JoinToken internal::token_in(const CliqueId& id) { return contents_of(id).token; }

std::vector<internal::Address> internal::root_addresses_in(const CliqueId& id) {
  const Contents contents = contents_of(id);
  std::vector<Address> addresses;
  for (std::string_view rest(contents.ips.data(), contents.ips.size()); !rest.empty();) {
    const std::string_view ip = rest.substr(1, static_cast<unsigned char>(rest[0]));
    if (unpack_ip(ip).empty()) break;
    addresses.push_back({unpack_ip(ip), contents.port});
    rest.remove_prefix(1 + ip.size());
  }
  return addresses;
}

CliqueId internal::as_from_a_store(const CliqueId& id) {
  return std::bit_cast<CliqueId>(Contents{kMagic, token_in(id), 1, 0, {}});
}

bool internal::is_from_a_store(const CliqueId& id) { return contents_of(id).is_from_a_store != 0; }

CliqueId internal::derive_id(const std::string& job, const std::string& secret) {
  return id_of({digest("name\n" + job), digest("secret\n" + secret + '\n' + job)});
}

CliqueId CliqueId::create() {
  return internal::Offer::is_named() ? create_across_hosts() : id_of(internal::JoinToken::create());
}

CliqueId CliqueId::create_across_hosts() {
  const internal::Offer offer = internal::Offer::choose();
  uint16_t port = 0;
  internal::listen_on(offer.bound, port);  // only to find a free port
  return id_of(internal::JoinToken::create(), internal::at_port(offer.ips, port));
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
