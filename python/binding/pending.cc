#include "pending.hpp"

namespace unisono::python {

bool Pending::try_finish() {
  if (!arrays_) return true;
  if (!future_.ready()) return false;
  // A packed copy starts with its array's contents, so writing back is harmless even if the call
  // wrote nothing.
  arrays_->write_back();
  const std::optional<Arrays> released = std::exchange(arrays_, std::nullopt);
  return true;
}

int Pending::wait(nb::handle timeout) {
  const auto limit =
      timeout.is_none() ? no_timeout : duration_of("timeout", timeout, /*may_be_zero=*/true);
  try {
    const int source = !arrays_
                           ? future_.source()
                           : waiting([&] { return future_.wait_for(limit), future_.source(); });
    try_finish();
    return source;
  } catch (const Error&) {
    try_finish();
    throw;
  }
}

void PendingCalls::add(const std::shared_ptr<Pending>& call, bool is_collective) {
  if (!is_collective) return transfers_.push_back(call);
  Collective& added = collectives_.emplace_back(Collective{call});
  for (const Array& array : call->arrays().value().all()) {
    Index& index = array.is_copy() ? copies_ : others_;
    index.longest = std::max(index.longest, array.end() - array.begin());
    added.entries.emplace_back(&index,
                               index.entries.emplace(array.begin(), std::pair(&array, call)));
  }
}

// Releasing an array can run arbitrary Python code, which may re-enter this function.
void PendingCalls::reap() {
  while (!collectives_.empty() && collectives_.front().call->future().ready()) {
    const Collective ended = std::move(collectives_.front());
    collectives_.pop_front();
    for (const auto& [index, entry] : ended.entries) {
      index->entries.erase(entry);
      if (index->entries.empty()) index->longest = 0;
    }
    ended.call->try_finish();
  }

  // Transfers end in any order, so a sweep must look at all of them.
  constexpr size_t kLooksPerReap = 16;
  if (transfers_.empty()) return;
  auto taken = std::exchange(transfers_, {});
  const auto has_ended = [](const std::shared_ptr<Pending>& call) { return call->try_finish(); };
  while (!taken.empty() && has_ended(taken.front())) taken.pop_front();
  if (++reaps_since_sweep_ * kLooksPerReap >= taken.size()) {
    reaps_since_sweep_ = 0;
    taken.remove_if(has_ended);
  }
  transfers_.splice(transfers_.begin(), taken);
}

std::shared_ptr<Pending> PendingCalls::find_dependency(const Arrays& arrays) const {
  for (const Array& array : arrays.all()) {
    for (const Index* index : {&copies_, &others_}) {
      if (index == &others_ && !array.is_copy()) continue;
      for (auto entry =
               index->entries.lower_bound(array.begin() - std::min(array.begin(), index->longest));
           entry != index->entries.end() && entry->first < array.end(); ++entry) {
        const auto& [earlier, call] = entry->second;
        if (call->arrays() && array.depends_on(*earlier)) return call;
      }
    }
  }
  return nullptr;
}

std::shared_ptr<Pending> PendingCalls::oldest() const {
  if (!collectives_.empty()) return collectives_.front().call;
  const auto found = std::ranges::find(transfers_, false, &Pending::is_standing);
  return found == transfers_.end() ? nullptr : *found;
}

bool PendingCalls::has_callbacks() const {
  return std::ranges::any_of(transfers_, &Pending::has_callback) ||
         std::ranges::any_of(collectives_, &Pending::has_callback, &Collective::call);
}

}  // namespace unisono::python
