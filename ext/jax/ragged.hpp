// XLA's ragged-all-to-all, as uneven all-to-alls.
#pragma once

#include <xla/ffi/api/ffi.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <string>
#include <vector>

#include <unisono/unisono.hpp>

namespace unisono::jax {

// The operands. The four lists have the same number of slices for each rank, and count in rows.
// `output_offsets` are positions in the *receiver's* output.
struct Ragged {
  using Array = xla::ffi::AnyBuffer;

  // `result` becomes `output`, with the slices that this rank receives. A gradient `adds` them,
  // since a row that was sent several times comes back as often.
  void run(Communicator& comm, const Buffer& result, bool adds, const Executor& executor) const {
    if (result.bytes() != 0 && result.data() != output.untyped_data())
      std::memcpy(result.data(), output.untyped_data(), result.bytes());
    const size_t ranks = comm.size();
    const size_t slices = send_sizes.element_count() / ranks;

    const auto is_as_long = [&](const Array* list) {
      return list->element_count() == ranks * slices;
    };
    if (!std::ranges::all_of(std::array{&input_offsets, &send_sizes, &output_offsets, &recv_sizes},
                             is_as_long))
      refuse(comm, "the offsets and sizes need the same number of slices for each device",
             executor);
    if (input.element_type() != output.element_type())
      refuse(comm, "the operand and the output differ in type", executor);

    std::vector<int64_t> sent_to(ranks * slices);
    for (size_t index = 0; index < sent_to.size(); ++index)
      sent_to[index] = number(output_offsets, index);
    std::vector<int64_t> received_at(sent_to.size());
    comm.all_to_all(sent_to, received_at, executor);

    const Buffer whole(input.untyped_data(), input.element_count(), result.dtype());
    std::vector<ConstBuffer> from(ranks);
    std::vector<Buffer> to(ranks);
    adds = adds && any_overlap(received_at);
    std::vector<std::vector<std::byte>> terms(adds ? ranks : 0);
    std::vector<Buffer> sums;
    for (size_t slice = 0; slice < slices; ++slice) {
      try {
        for (size_t rank = 0, index = slice; rank < ranks; ++rank, index += slices) {
          from[rank] = rows_of(whole, input, number(input_offsets, index),
                               number(send_sizes, index), "input");
          to[rank] =
              rows_of(result, output, received_at[index], number(recv_sizes, index), "output");
        }
      } catch (const Error& error) {
        comm.refuse(error, executor);
      }
      if (adds) sums = to;
      for (size_t rank = 0; rank < terms.size(); ++rank) {
        terms[rank].resize(to[rank].bytes());
        to[rank] = {terms[rank].data(), to[rank].count(), result.dtype()};
      }
      comm.all_to_all(from, to, executor);
      for (size_t rank = 0; rank < terms.size(); ++rank) {
        add<float, double, bf16, f16, f8e4m3fn, f8e5m2, std::complex<float>, std::complex<double>>(
            to[rank], sums[rank]);
      }
    }
  }

  bool any_overlap(const std::vector<int64_t>& starts) const {
    std::vector<std::pair<int64_t, int64_t>> spans;
    for (size_t index = 0; index < starts.size(); ++index) {
      if (const int64_t rows = number(recv_sizes, index); rows > 0)
        spans.emplace_back(starts[index], rows);
    }
    std::ranges::sort(spans);
    return std::ranges::adjacent_find(spans, [](const auto& first, const auto& next) {
             return next.first - first.first < first.second;
           }) != spans.end();
  }

  template <class T, class... Others>
  static void add(const Buffer& term, const Buffer& sum) {
    using Wide = std::conditional_t<sizeof(T) < sizeof(float), float, T>;
    if (sum.dtype() == dtype_of<T>) {
      const T* next = static_cast<const T*>(term.data());
      for (T& each : std::span(static_cast<T*>(sum.data()), sum.count()))
        each = T(static_cast<Wide>(each) + static_cast<Wide>(*next++));
    } else if constexpr (sizeof...(Others) != 0) {
      add<Others...>(term, sum);
    }
  }

  static void refuse(Communicator& comm, const std::string& why, const Executor& executor) {
    comm.refuse({Code::invalid_argument, "ragged_all_to_all: " + why}, executor);
  }

  static int64_t number(const Array& list, size_t index) {
    using enum xla::ffi::DataType;
    const auto read = [&](auto sample) {
      return static_cast<int64_t>(static_cast<const decltype(sample)*>(list.untyped_data())[index]);
    };
    switch (list.element_type()) {
      case S8:
        return read(int8_t{});
      case U8:
        return read(uint8_t{});
      case S16:
        return read(int16_t{});
      case U16:
        return read(uint16_t{});
      case S32:
        return read(int32_t{});
      case U32:
        return read(uint32_t{});
      default:
        return read(int64_t{});
    }
  }

  static Buffer rows_of(const Buffer& whole, const Array& array, int64_t first, int64_t count,
                        const std::string& name) {
    if (count == 0) return whole.slice(0, 0);
    const int64_t rows = array.dimensions()[0];
    if (first < 0 || count < 0 || count > rows - first) {
      throw Error(Code::invalid_argument, "ragged_all_to_all: a slice of " + std::to_string(count) +
                                              " rows at row " + std::to_string(first) +
                                              " is outside the " + name + ", which has " +
                                              std::to_string(rows));
    }
    const size_t row = whole.count() / rows;
    return whole.slice(first * row, count * row);
  }

  Array input;
  Array output;
  Array input_offsets;
  Array send_sizes;
  Array output_offsets;
  Array recv_sizes;
};

}  // namespace unisono::jax
