// A request for several tensors joins them, or makes a call for each. So the ranks first compare
// their lists, to find a mismatch in any tensor while none has changed.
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

// Throws the error that `tensor` would get in a call of its own, which names the ranks and their
// values. A broadcast compares the same, and takes any type.
inline void try_alone(const Call& call, const at::Tensor& tensor, bool compares_shape,
                      const std::string& topic) try {
  Staging staging;
  call.comm.broadcast(staging.out(at::zeros(tensor.sizes(), tensor.options())), 0,
                      compares_shape ? call.executor.with_shape(tensor.sizes()) : call.executor);
} catch (const Error& error) {
  if (error.code() != Code::mismatch) throw;
  const std::string text = error.what();
  throw Error(error.code(), topic + text.substr(text.find(':')),
              {error.ranks().begin(), error.ranks().end()});
}

// `blocks` has one tensor for each of `own`, or one from each rank. A label could not do this
// comparison, since a flat tensor goes with any shape.
inline void compare_lists(const Call& call, const char* name, at::TensorList own,
                          at::TensorList blocks, bool compares_shapes) {
  constexpr size_t kVotesEach = 3;
  std::vector<Vote> votes;
  votes.reserve(kVotesEach * blocks.size());
  for (const at::Tensor& tensor : blocks) {
    votes.insert(votes.end(), {Vote(tensor.numel()), Vote(static_cast<int>(tensor.scalar_type())),
                               compares_shapes ? vote_on_shape(tensor) : Vote()});
  }
  const Buffer words(votes.data(), 2 * votes.size(), DType::u64);
  const std::string label = name + (" with a list of " + std::to_string(own.size()));
  call.comm.all_reduce(words, words, Op::bit_or, call.executor.with_label(label));

  for (size_t index = 0; index < blocks.size(); ++index) {
    if (std::ranges::none_of(std::span(votes).subspan(index * kVotesEach, kVotesEach),
                             &Vote::is_split))
      continue;
    try_alone(call, blocks[index], compares_shapes,
              c10::str(name, ", tensor ", index * own.size() / blocks.size(), " of the list"));
  }
}

// Checks that each of `own` is this rank's block of its part of `blocks`.
inline void check_blocks(const Communicator& comm, at::TensorList own, at::TensorList blocks) {
  const bool are_whole = blocks.size() == own.size();
  TORCH_CHECK(are_whole || blocks.size() == own.size() * comm.size(), "lists of ", own.size(),
              " and ", blocks.size(), " tensors do not fit each other on ", comm.size(), " ranks");
  for (size_t index = 0; index < own.size(); ++index) {
    const at::Tensor& other = blocks[are_whole ? index : (index * comm.size()) + comm.rank()];
    const int64_t count = own[index].numel() * (are_whole ? comm.size() : 1);
    TORCH_CHECK(other.numel() == count && other.scalar_type() == own[index].scalar_type(),
                "tensor ", index, " of the list does not fit: it needs ", count, " elements of ",
                own[index].scalar_type(), " on the other side, not ", other.numel(), " of ",
                other.scalar_type());
  }
}

// Each of these is a Request::compare.

inline void compare_all_reduce(const Call& call) {
  for (const at::Tensor& tensor : call.outputs) {
    TORCH_CHECK(tensor.scalar_type() == call.outputs[0].scalar_type(),
                "all tensors must have the same type");
  }
  compare_lists(call, "all_reduce", call.outputs, call.outputs, /*compares_shapes=*/true);
}

inline void compare_all_gather(const Call& call) {
  check_blocks(call.comm, call.inputs, call.outputs);
  compare_lists(call, "all_gather", call.inputs, call.outputs, /*compares_shapes=*/false);
}

inline void compare_reduce_scatter(const Call& call) {
  check_blocks(call.comm, call.outputs, call.inputs);
  compare_lists(call, "reduce_scatter", call.outputs, call.inputs, /*compares_shapes=*/true);
}

}  // namespace unisono::pytorch
