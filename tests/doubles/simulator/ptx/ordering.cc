// Vector clocks, and how releases, acquires and fences pass them between threads.
#include "ordering.hpp"

#include <algorithm>
#include <atomic>

namespace simulator::ptx {
namespace {

constexpr uint64_t kOfBlock = ~uint64_t{0xffff};
constexpr uint64_t kOfStream = ~uint64_t{0xffff'ffff};

size_t index_of(Scope scope) { return static_cast<size_t>(scope); }

}  // namespace

uint64_t Clock::key_of(ThreadId who) {
  const auto part = [](uint16_t index) { return uint64_t{static_cast<uint16_t>(index + 1)}; };
  return (uint64_t{who.stream} << 32) | (part(who.block) << 16) | part(who.thread);
}

bool Clock::covers(ThreadId who, uint32_t time, bool across_aliases) const {
  if (!entries_) return false;
  const uint64_t own = key_of(who);
  const Entry* entry = entries_->data();
  const Entry* const end = entry + entries_->size();
  for (const uint64_t key : {own & kOfStream, own & kOfBlock, own}) {
    entry = std::ranges::lower_bound(entry, end, key, {}, &Entry::key);
    if (entry == end) return false;
    if (entry->key == key && (across_aliases ? entry->fenced_time : entry->time) >= time)
      return true;
  }
  return false;
}

void Clock::join(const Clock& other) {
  if (!other.entries_ || other.entries_ == entries_) return;
  if (!entries_) return void(entries_ = other.entries_);
  Entries all(entries_->size() + other.entries_->size());
  std::ranges::merge(*entries_, *other.entries_, all.begin(), {}, &Entry::key, &Entry::key);

  Entries joined;
  joined.reserve(all.size());
  Entry stream{};
  Entry block{};
  for (size_t i = 0; i < all.size(); ++i) {
    Entry entry = all[i];
    if (i + 1 < all.size() && all[i + 1].key == entry.key) {
      entry.time = std::max(entry.time, all[++i].time);
      entry.fenced_time = std::max(entry.fenced_time, all[i].fenced_time);
    }
    const auto is_within = [&](const Entry& whole, uint64_t mask) {
      return whole.key == (entry.key & mask) && whole.time >= entry.time &&
             whole.fenced_time >= entry.fenced_time;
    };
    if (is_within(stream, kOfStream) || is_within(block, kOfBlock)) continue;
    if (entry.key == (entry.key & kOfStream)) stream = entry;
    if (entry.key == (entry.key & kOfBlock)) block = entry;
    joined.push_back(entry);
  }
  entries_ = std::make_shared<const Entries>(std::move(joined));
}

void Clock::add(ThreadId who, uint32_t time) {
  Clock one;
  one.entries_ = std::make_shared<const Entries>(1, Entry{key_of(who), time, 0});
  join(one);
}

void Clock::fence_aliases() {
  if (!entries_) return;
  Entries fenced = *entries_;
  for (Entry& entry : fenced) entry.fenced_time = entry.time;
  entries_ = std::make_shared<const Entries>(std::move(fenced));
}

StreamOrder& StreamOrder::of_this_thread() {
  static std::atomic<uint16_t> streams{0};
  thread_local StreamOrder order{++streams};
  return order;
}

void StreamOrder::end_work(const Clock& acquired) {
  clock.join(acquired);
  clock.add({.stream = id}, now++);
  clock.fence_aliases();
}

Clock ThreadOrder::snapshot() {
  Clock all = clock;
  all.add(id, stream_->now++);
  return all;
}

ByScope ThreadOrder::publish(Semantics semantics) {
  const Clock released = semantics.releases ? snapshot() : Clock();
  ByScope published;
  for (size_t scope = 0; scope <= index_of(semantics.scope); ++scope)
    published[scope] = semantics.releases ? released : fenced_[scope];
  return published;
}

void ThreadOrder::observe(ThreadId writer, const ByScope& published, Semantics semantics) {
  const Scope distance = id.distance_to(writer);
  if (semantics.scope < distance) return;
  (semantics.acquires ? clock : observed_[index_of(distance)]).join(published[index_of(distance)]);
}

void ThreadOrder::fence(Semantics semantics) {
  const size_t scopes = index_of(semantics.scope) + 1;
  for (size_t scope = 0; semantics.acquires && scope < scopes; ++scope)
    clock.join(observed_[scope]);
  if (semantics.releases) std::fill_n(fenced_.begin(), scopes, snapshot());
}

void ThreadOrder::fence_aliases() {
  clock = snapshot();
  clock.fence_aliases();
}

}  // namespace simulator::ptx
