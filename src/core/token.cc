// Making, hashing and comparing tokens.
#include "core/token.hpp"

#include <sys/random.h>

#include <bit>

#include "core/errors.hpp"

namespace unisono::internal {

Token random_token() {
  Token token;
  while (getrandom(token.data(), token.size(), 0) != static_cast<ssize_t>(token.size())) {
    if (errno != EINTR) throw os_error("cannot get random bytes");
  }
  return token;
}

Token digest(std::string_view text) {
  std::array<uint64_t, 2> state{text.size(), 1};
  for (const char c : text) {
    state[0] = scramble(state[0] + state[1] + static_cast<unsigned char>(c));
    state[1] = scramble(state[1] + 1) ^ state[0];
  }
  return std::bit_cast<Token>(state);
}

uint64_t public_id(const Token& secret) {
  const Token hash = digest("id\n" + std::string(secret.begin(), secret.end()));
  return std::bit_cast<std::array<uint64_t, 2>>(hash)[0];
}

bool same_secret(std::span<const unsigned char> a, std::span<const unsigned char> b) {
  if (a.size() != b.size()) return false;
  unsigned difference = 0;
  for (size_t i = 0; i < a.size(); ++i) difference |= a[i] ^ b[i];
  return difference == 0;
}

}  // namespace unisono::internal
