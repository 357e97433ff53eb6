// Serialises trivially copyable values as raw bytes. All hosts must have the same byte order.
#pragma once

#include <cstring>
#include <string>
#include <type_traits>
#include <vector>

#include "core/call.hpp"

namespace unisono::internal {

template <class T>
  requires std::is_trivially_copyable_v<T>
ConstBytes as_wire(const T& value) {
  return std::as_bytes(std::span(&value, 1));
}

// Takes a T from the front of `bytes`.
template <class T>
  requires std::is_trivially_copyable_v<T>
T take(ConstBytes& bytes) {
  if (bytes.size() < sizeof(T))
    throw Error(Code::system, "a message from another host is cut short");
  T value;
  std::memcpy(static_cast<void*>(&value), bytes.data(), sizeof(T));
  bytes = bytes.subspan(sizeof(T));
  return value;
}

template <class T>
std::string encode(const T& value) {
  return {reinterpret_cast<const char*>(as_wire(value).data()), sizeof(T)};
}

template <class T>
T decode(std::string_view text) {
  ConstBytes bytes = std::as_bytes(std::span(text));
  return take<T>(bytes);
}

template <class T>
std::string encode_all(const std::vector<T>& values) {
  std::string text;
  for (const T& value : values) text += encode(value);
  return text;
}

template <class T>
std::vector<T> decode_all(std::string_view text) {
  std::vector<T> values;
  for (ConstBytes bytes = std::as_bytes(std::span(text)); !bytes.empty();)
    values.push_back(take<T>(bytes));
  return values;
}

// Packs a list of strings into one string, each prefixed with its length.
inline std::string bundle(const std::vector<std::string>& items) {
  std::string text;
  for (const std::string& item : items) text += encode(static_cast<uint32_t>(item.size())) + item;
  return text;
}

inline std::vector<std::string> unbundle(std::string_view text) {
  std::vector<std::string> items;
  while (!text.empty()) {
    const auto length = decode<uint32_t>(text);
    text.remove_prefix(sizeof(length));
    text.remove_prefix(items.emplace_back(text.substr(0, length)).size());
  }
  return items;
}

}  // namespace unisono::internal
