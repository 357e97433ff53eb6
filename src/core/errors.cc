// The public Error class, the wording of rank lists, and the packing of errors into bytes.
#include "core/errors.hpp"

#include <algorithm>
#include <new>
#include <system_error>
#include <vector>

#include <fmt/format.h>

#include <unisono/transfer.hpp>

namespace unisono {

Error::Error(Code code, const std::string& message, std::vector<int> ranks)
    : std::runtime_error(message), code_(code) {
  std::ranges::sort(ranks);
  ranks.erase(std::unique(ranks.begin(), ranks.end()), ranks.end());
  ranks_ = std::make_shared<const std::vector<int>>(std::move(ranks));
}

namespace internal {

Error os_error(std::string_view action, int number) {
  const char* remedy = number == ENFILE ? ". Raise fs.file-max" : "";
  if (number == EMFILE) remedy = ". Raise ulimit -n";
  return {number == ENOMEM ? Code::out_of_memory : Code::system,
          fmt::format("{}: {}{}", action, std::generic_category().message(number), remedy)};
}

Error current_error() {
  try {
    throw;
  } catch (const Error& error) {
    return error;
  } catch (const std::bad_alloc&) {
    return {Code::out_of_memory, "out of memory"};
  } catch (const std::exception& error) {
    return {Code::system, error.what()};
  } catch (...) {
    return {Code::system, "an exception of unknown type"};
  }
}

Error blame(std::string_view call, int rank, const Error& cause) {
  return {cause.code(), fmt::format("{}: rank {}: {}", call, rank, cause.what()), {rank}};
}

Error blame_unless_attributed(std::string_view call, int rank, const Error& cause) {
  return cause.ranks().empty() ? blame(call, rank, cause) : cause;
}

std::string name_ranks(std::span<const int> ranks) {
  constexpr size_t kShortestRun = 4;
  constexpr size_t kMostItems = 12;
  std::vector<std::string> items;
  for (size_t first = 0; first < ranks.size();) {
    if (items.size() == kMostItems) {
      items.push_back(fmt::format("{} more", ranks.size() - first));
      break;
    }
    size_t end = first + 1;
    while (end < ranks.size() && ranks[end] == ranks[end - 1] + 1) ++end;
    const bool run = end - first >= kShortestRun;
    items.push_back(run ? fmt::format("{} to {}", ranks[first], ranks[end - 1])
                        : std::to_string(ranks[first]));
    first = run ? end : first + 1;
  }
  std::string text = ranks.size() == 1 ? "rank " : "ranks ";
  for (size_t i = 0; i < items.size(); ++i) {
    if (i > 0) text += i + 1 == items.size() ? " and " : ", ";
    text += items[i];
  }
  return text;
}

std::string name_source(int source) {
  return source == any_source ? "any rank" : fmt::format("rank {}", source);
}

std::vector<int> awaited_ranks(int source, int rank, int size) {
  if (source != any_source) return {source};
  std::vector<int> others;
  for (int other = 0; other < size; ++other) {
    if (other != rank || size == 1) others.push_back(other);
  }
  return others;
}

std::string name_elements(uint64_t count) {
  return fmt::format("{} element{}", count, count == 1 ? "" : "s");
}

PackedError::PackedError(const Error& error) : code_(error.code()) {
  std::string_view(error.what()).copy(message_.data(), message_.size());
  for (const int rank : error.ranks()) {
    if (rank < 0 || rank >= kMaxRanks) continue;
    const auto number = static_cast<uint16_t>(rank);
    if (run_count_ > 0 && runs_[run_count_ - 1][1] + 1 == rank) {
      runs_[run_count_ - 1][1] = number;
    } else if (run_count_ < runs_.size()) {
      runs_[run_count_++] = {number, number};
    }
  }
}

Error PackedError::unpack() const {
  std::vector<int> ranks;
  for (const auto& [first, last] :
       std::span(runs_).first(std::min<size_t>(run_count_, runs_.size()))) {
    // These bytes may come from the network. Requiring the runs to ascend bounds the list's length.
    if (!ranks.empty() && first <= ranks.back()) break;
    for (int rank = first; rank <= last; ++rank) ranks.push_back(rank);
  }
  const bool is_known = code_ >= Code::invalid_argument && code_ <= Code::system;
  return {is_known ? code_ : Code::system,
          std::string(message_.begin(), std::ranges::find(message_, '\0')), ranks};
}

}  // namespace internal
}  // namespace unisono
