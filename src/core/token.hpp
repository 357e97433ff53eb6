// 128-bit identifiers and secrets.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string_view>

namespace unisono::internal {

// A unique id, or a secret.
using Token = std::array<unsigned char, 16>;

// From the kernel's random source.
Token random_token();

// A hash that gives the same result on every host. It is not cryptographic: see keyed_digest().
Token digest(std::string_view text);

// An id that may be shown, from a token that may not: 64 bits of a digest.
uint64_t public_id(const Token& secret);

// Compares two secrets in constant time, so the timing does not reveal where they differ.
bool same_secret(std::span<const unsigned char> a, std::span<const unsigned char> b);

// A bijection that scatters its input over all 64 bits (SplitMix64's finaliser).
constexpr uint64_t scramble(uint64_t x) {
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9ULL;
  x = (x ^ (x >> 27)) * 0x94d049bb133111ebULL;
  return x ^ (x >> 31);
}

}  // namespace unisono::internal
