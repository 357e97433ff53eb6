// Parsers and formatters of sizes, durations, integers and hex.
#include "core/text.hpp"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <cstdlib>
#include <initializer_list>

#include <fmt/format.h>

#include <unisono/error.hpp>

namespace unisono::internal {
namespace {

struct Unit {
  std::initializer_list<std::string_view> names;
  uint64_t factor;
};

// Parses a decimal number and a unit. The result is rounded to a whole number, but a positive value
// never rounds to 0.
std::optional<uint64_t> parse_quantity(std::string_view text, std::initializer_list<Unit> units) {
  constexpr double kLargestExact = 0x1p53;
  text = trim(text);
  const size_t digits = std::min(text.find_first_not_of("0123456789."), text.size());
  const std::string suffix = lowercase(trim(text.substr(digits)));
  const std::string_view decimal = text.substr(0, digits);
  double number = 0;
  const auto [end, error] =
      std::from_chars(decimal.data(), decimal.data() + decimal.size(), number);
  if (error != std::errc() || end != decimal.data() + decimal.size()) return std::nullopt;
  for (const Unit& unit : units) {
    if (std::ranges::find(unit.names, suffix) == unit.names.end()) continue;
    const double value = number * static_cast<double>(unit.factor);
    if (value > kLargestExact) return std::nullopt;
    return static_cast<uint64_t>(value > 0 ? std::max(std::round(value), 1.0) : 0);
  }
  return std::nullopt;
}

[[noreturn]] void reject_text(std::string_view name, std::string_view text,
                              std::string_view wanted) {
  constexpr size_t kShown = 80;
  throw Error(Code::invalid_argument,
              fmt::format("{}: '{}' is not {}", name, text.substr(0, kShown), wanted));
}

}  // namespace

uint64_t parse_size(std::string_view name, std::string_view text) {
  const auto bytes = parse_quantity(text, {{{"", "b", "byte", "bytes"}, 1},
                                           {{"k", "kb", "ki", "kib"}, 1ULL << 10},
                                           {{"m", "mb", "mi", "mib"}, 1ULL << 20},
                                           {{"g", "gb", "gi", "gib"}, 1ULL << 30},
                                           {{"t", "tb", "ti", "tib"}, 1ULL << 40}});
  if (!bytes) reject_text(name, text, "a size. Write it like 4096, 16K, 64M, 64MiB, 64mb or 1.5G");
  return *bytes;
}

std::chrono::milliseconds parse_duration(std::string_view name, std::string_view text) {
  const auto millis = parse_quantity(text, {{{"ms", "msec"}, 1},
                                            {{"", "s", "sec", "secs", "second", "seconds"}, 1000},
                                            {{"m", "min", "mins", "minute", "minutes"}, 60'000},
                                            {{"h", "hr", "hour", "hours"}, 3'600'000}});
  if (!millis) reject_text(name, text, "a duration. Write it like 500ms, 30s, 10min or 1.5h");
  return std::chrono::milliseconds(*millis);
}

int parse_int(std::string_view name, std::string_view text, int least, int most) {
  const std::string_view digits = trim(text);
  int value = 0;
  const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), value);
  if (error != std::errc() || end != digits.data() + digits.size() || value < least ||
      value > most) {
    reject_text(name, text, fmt::format("a whole number from {} to {}", least, most));
  }
  return value;
}

std::string format_size(uint64_t bytes) {
  std::string_view unit = "B";
  for (const std::string_view larger : {"KiB", "MiB", "GiB"}) {
    if (bytes == 0 || bytes % 1024 != 0) break;
    bytes /= 1024;
    unit = larger;
  }
  return fmt::format("{} {}", bytes, unit);
}

std::string format_duration(std::chrono::milliseconds duration) {
  const auto millis = duration.count();
  if (millis < 1000) return fmt::format("{} ms", millis);
  const auto tenths = millis / 100 % 10;
  return tenths == 0 ? fmt::format("{} s", millis / 1000)
                     : fmt::format("{}.{} s", millis / 1000, tenths);
}

std::string printable(std::string_view text) {
  std::string shown;
  for (size_t at = 0; at < text.size(); ++at) {
    // In UTF-8, the controls from 0x80 to 0x9f follow a byte of 0xc2.
    const bool is_high =
        text[at] == '\xc2' && at + 1 < text.size() && (text[at + 1] & 0xe0) == 0x80;
    const auto byte = static_cast<unsigned char>(text[is_high ? ++at : at]);
    shown += is_high || byte < 0x20 || byte == 0x7f ? fmt::format("\\x{:02x}", byte)
                                                    : std::string(1, text[at]);
  }
  return shown;
}

std::string quote(std::string_view text, size_t most_bytes) {
  const std::string shown = printable(text.substr(0, most_bytes + 4));
  size_t length = std::min(shown.size(), most_bytes);
  while (length < shown.size() && (shown[length] & 0xc0) == 0x80) ++length;
  return fmt::format("'{}{}'", shown.substr(0, length), length < shown.size() ? "..." : "");
}

void write_text(std::string_view text, std::span<char> field) {
  size_t length = std::min(text.size(), field.size());
  while (length != 0 && length < text.size() && (text[length] & 0xc0) == 0x80) --length;
  std::ranges::fill(field.subspan(text.copy(field.data(), length)), '\0');
}

std::string read_text(std::span<const char> field) {
  const std::string_view text(field.data(), field.size());
  return std::string(text.substr(0, text.find_last_not_of('\0') + 1));
}

std::string_view trim(std::string_view text) {
  constexpr std::string_view kBlanks = " \t\r\n";
  text.remove_prefix(std::min(text.find_first_not_of(kBlanks), text.size()));
  return text.substr(0, text.find_last_not_of(kBlanks) + 1);
}

std::string lowercase(std::string_view text) {
  std::string result(text);
  for (char& c : result) {
    if (c >= 'A' && c <= 'Z') c = static_cast<char>(c - 'A' + 'a');
  }
  return result;
}

std::string to_hex(std::span<const unsigned char> bytes) {
  std::string text;
  for (const unsigned char byte : bytes) text += fmt::format("{:02x}", byte);
  return text;
}

bool from_hex(std::string_view text, std::span<unsigned char> bytes) {
  if (text.size() != 2 * bytes.size()) return false;
  for (size_t i = 0; i < bytes.size(); ++i) {
    const char* pair = &text[2 * i];
    if (std::from_chars(pair, pair + 2, bytes[i], 16).ptr != pair + 2) return false;
  }
  return true;
}

std::optional<bool> parse_switch(std::string_view text) {
  const std::string word = lowercase(trim(text));
  if (word == "1" || word == "on" || word == "yes" || word == "true") return true;
  if (word == "0" || word == "off" || word == "no" || word == "false") return false;
  return std::nullopt;
}

std::string clean_url(std::string_view url) {
  url = trim(url);
  const size_t scheme = url.find("://") == std::string_view::npos ? 0 : url.find("://");
  return lowercase(url.substr(0, scheme)).append(url.substr(scheme));
}

std::optional<std::string> environment_variable(const char* name) {
  const char* value = std::getenv(name);
  if (value == nullptr || trim(value).empty()) return std::nullopt;
  return std::string(trim(value));
}

}  // namespace unisono::internal
