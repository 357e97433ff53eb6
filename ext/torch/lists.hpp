// Compares the ranks' lists of tensors, before a call that joins them or reduces them in turn.
#pragma once

#include <functional>
#include <string_view>

#include "session.hpp"

namespace unisono::pytorch {

// Shows whether ranks differ in a number. After a bitwise OR over them, they do if some bit is set
// in both words. A rank that leaves both 0 goes with any.
struct Vote {
  Vote() = default;
  explicit Vote(uint64_t number) : ones(number), zeros(~number) {}

  bool is_split() const { return (ones & zeros) != 0; }

  uint64_t ones = 0;
  uint64_t zeros = 0;
};

// By the rule of Executor::with_shape.
inline Vote vote_on_shape(const at::Tensor& tensor) {
  c10::DimVector lengths;
  std::ranges::remove_copy(tensor.sizes(), std::back_inserter(lengths), 1);
  if (lengths.size() < 2 || tensor.numel() == 0) return {};
  return Vote(std::hash<std::string_view>()(
      {reinterpret_cast<const char*>(lengths.data()), lengths.size_in_bytes()}));
}

// A collective. It throws on all ranks if any tensor would be a mismatch of count or shape in a
// call of its own. A label could not do this, since a flat tensor goes with any shape.
inline void compare_lists(const Call& call, at::TensorList tensors) {
  std::vector<Vote> votes;
  for (const at::Tensor& tensor : tensors)
    votes.insert(votes.end(), {Vote(tensor.numel()), vote_on_shape(tensor)});
  const Buffer words(votes.data(), 2 * votes.size(), DType::u64);
  const std::string length = std::to_string(tensors.size()) + " tensors";
  call.comm.all_reduce(words, words, Op::bit_or, call.executor.with_label(length));

  const auto split = std::ranges::find_if(votes, &Vote::is_split);
  if (split == votes.end()) return;
  const size_t index = (split - votes.begin()) / 2;
  const std::string place = c10::str(", for tensor ", index, " of the list");
  try {
    // Such a call names the ranks and their values, unless its shorter hashes collide.
    std::vector<uint8_t> trial(tensors[index].numel());
    call.comm.all_reduce(trial, call.executor.with_shape(tensors[index].sizes()));
  } catch (const Error& error) {
    throw Error(error.code(), error.what() + place, {error.ranks().begin(), error.ranks().end()});
  }
  throw Error(Code::mismatch, "all_reduce: the ranks passed different shapes" + place);
}

}  // namespace unisono::pytorch
