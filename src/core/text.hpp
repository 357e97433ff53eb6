// Parsing and formatting of sizes, durations and other values that people type and read.
#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>

namespace unisono::internal {

// On bad text, each parser throws `invalid_argument`. The message gives the setting's `name`, the
// text and the accepted forms.

// "4096", "64M", "64MiB", "64mb", "1.5 G". All suffixes are powers of 1024.
uint64_t parse_size(std::string_view name, std::string_view text);

// "30s", "500ms", "2min", "1.5h", or a bare number of seconds.
std::chrono::milliseconds parse_duration(std::string_view name, std::string_view text);

int parse_int(std::string_view name, std::string_view text, int least, int most);

std::string format_size(uint64_t bytes);
std::string format_duration(std::chrono::milliseconds duration);

// With control characters written as \x1b, so that a terminal does not obey them.
std::string printable(std::string_view text);

// A user's text for a message: in quotes, on one line, and cut short after `most_bytes`.
std::string quote(std::string_view text, size_t most_bytes);

// A text in a field of fixed size, which is padded with zeros. A longer text is cut between two
// characters.
void write_text(std::string_view text, std::span<char> field);
std::string read_text(std::span<const char> field);

std::string_view trim(std::string_view text);
std::string lowercase(std::string_view text);

std::string to_hex(std::span<const unsigned char> bytes);

// Fills `bytes` from exactly twice as many hex digits, or returns false.
bool from_hex(std::string_view text, std::span<unsigned char> bytes);

// "1", "on", "yes" or "true", and their opposites, in any case. Nothing for any other text.
std::optional<bool> parse_switch(std::string_view text);

// A store's URL, with no spaces around it and its scheme in lower case.
std::string clean_url(std::string_view url);

// The variable's value without the spaces around it, unless that is empty.
std::optional<std::string> environment_variable(const char* name);

}  // namespace unisono::internal
