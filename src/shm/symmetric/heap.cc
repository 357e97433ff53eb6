// Maps symmetric arrays, and translates between pointers and symmetric addresses.
#include "shm/symmetric/heap.hpp"

#include <sys/mman.h>
#include <sys/sysinfo.h>
#include <unistd.h>

#include <algorithm>

#include <fmt/format.h>

#include "core/errors.hpp"
#include "core/text.hpp"
#include "os/container.hpp"

namespace unisono::internal {
namespace {

constexpr int kPopulateWrite = 23;  // MADV_POPULATE_WRITE, which older headers lack

size_t page_bytes() { return static_cast<size_t>(getpagesize()); }

// Always leaves a gap after a copy, so that a pointer to its end is not the start of the next copy.
size_t stride_of(size_t copy_bytes) { return ((copy_bytes / page_bytes()) + 1) * page_bytes(); }

uintptr_t number_of(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer); }

bool contains(ConstBytes outer, ConstBuffer inner) {
  const uintptr_t offset = number_of(inner.data()) - number_of(outer.data());
  return offset <= outer.size() && inner.bytes() <= outer.size() - offset;
}

}  // namespace

// Checks the size against the machine's memory. The kernel would grant any size, and then kill some
// process for lack of memory once the pages were touched.
size_t Region::bytes_needed(size_t copy_bytes, int ranks) {
  struct sysinfo machine{};
  sysinfo(&machine);
  const size_t memory = (machine.totalram + machine.totalswap) * machine.mem_unit;
  if (copy_bytes > memory / ranks) {
    throw Error(Code::out_of_memory,
                fmt::format("{} copies of {} are more than this machine's {} MiB", ranks,
                            format_size(copy_bytes), memory >> 20));
  }
  return page_bytes() + (ranks * stride_of(copy_bytes));
}

Region::Region(const Fd& memory, size_t copy_bytes, int ranks, uint64_t address)
    : page_(page_bytes()),
      copy_bytes_(copy_bytes),
      stride_(stride_of(copy_bytes)),
      address_(address),
      mapping_(memory, bytes_needed(copy_bytes, ranks)) {}

// Other ranks may be drawing on the same limit. So the pages are taken in steps, and a step starts
// only if there is room for every rank to take one.
void Region::populate(int rank, int ranks) const {
  constexpr size_t kBytesPerStep = 64 << 20;  // of all ranks together
  const Bytes copy = copy_of(rank);
  const size_t step = stride_of(kBytesPerStep / ranks);
  for (size_t done = 0; done < copy.size(); done += step) {
    const Bytes part = window(copy, done, step);
    require_memory(std::max(copy.size() - done, part.size() * ranks));
    if (madvise(part.data(), part.size(), kPopulateWrite) == 0) continue;
    if (errno == ENOMEM || errno == EFAULT) throw os_error("cannot back symmetric memory", ENOMEM);
    // Linux before 5.14 lacks MADV_POPULATE_WRITE.
    std::ranges::fill(part, std::byte{0});
  }
}

// Shared memory takes the first advice, and private memory the second.
void Region::discard(int rank) const {
  for (const int advice : {MADV_REMOVE, MADV_DONTNEED})
    madvise(copy_of(rank).data(), stride_, advice);
}

Region::Spare Region::spare_for(const Fd& memory, int rank) const {
  const size_t offset = copy_of(rank).data() - mapping_.data();
  return {rank, Mapping::spare(memory, stride_, offset), Mapping(memory, stride_, offset)};
}

// Peers may still be reading the shared pages, so those are freed only if memory is short.
void Region::make_private(Spare& spare) const {
  constexpr size_t kBytesPerStep = 16 << 20;
  const Bytes copy = copy_of(spare.rank);
  if (!spare.own.replace(copy.data())) return;
  const bool is_short = caught([&] { require_memory(mapping_.bytes()); }).has_value();
  for (size_t done = 0; done < copy.size(); done += kBytesPerStep) {
    const Bytes part = window(copy, done, kBytesPerStep);
    if (madvise(part.data(), part.size(), kPopulateWrite) != 0) {
      for (size_t at = 0; at < part.size(); at += page_)
        __atomic_fetch_or(reinterpret_cast<char*>(&part[at]), 0, __ATOMIC_SEQ_CST);
    }
    if (is_short) madvise(spare.shared.data() + done, part.size(), MADV_REMOVE);
  }
}

void Heap::make_private() {
  const std::scoped_lock lock(mutex_, dropped_->mutex);
  for (const uint64_t address : dropped_->addresses) spares_.erase(address);
  if (!spares_.empty()) is_private_ = true;
  for (auto& [address, spare] : spares_) by_address_.at(address)->make_private(spare);
  spares_.clear();
}

std::shared_ptr<Region> Heap::add(const std::shared_ptr<Region>& region,
                                  std::optional<Region::Spare> spare) {
  const std::scoped_lock lock(mutex_);
  if (spare) spares_.emplace(region->address(), std::move(*spare));
  by_address_.emplace(region->address(), region);
  by_pointer_.emplace(number_of(region->whole().data()), region.get());
  next_address_ = region->address() + region->whole().size();
  // The deleter holds its list entry ready, so that it cannot fail.
  return {region.get(), [region, dropped = dropped_, entry = std::list{region->address()},
                         guard = ForkGuard()](Region* /*same*/) mutable {
            if (guard.inherited()) return;
            const std::scoped_lock dropping(dropped->mutex);
            dropped->addresses.splice(dropped->addresses.end(), entry);
          }};
}

void Heap::reclaim() {
  const std::scoped_lock lock(mutex_, dropped_->mutex);
  dropped_->addresses.remove_if([&](uint64_t address) {
    const Region& region = *by_address_.at(address);
    if (region.holders() != 0) return false;
    by_pointer_.erase(number_of(region.whole().data()));
    by_address_.erase(address);
    spares_.erase(address);
    return true;
  });
}

const Region* Heap::region_at(const void* pointer) const {
  const auto after = by_pointer_.upper_bound(number_of(pointer));
  if (after == by_pointer_.begin()) return nullptr;
  const auto& [start, region] = *std::prev(after);
  return number_of(pointer) - start < region->whole().size() ? region : nullptr;
}

bool Heap::covers_slowly(const Call& call) const {
  const auto is_symmetric = [&](ConstBuffer buffer) {
    if (buffer.count() == 0) return true;
    const Region* region = region_at(buffer.data());
    return region != nullptr && contains(region->whole(), buffer);
  };
  const auto all_symmetric = [&](const auto& operand) {
    return operand.list ? std::ranges::all_of(*operand.list, is_symmetric)
                        : is_symmetric(operand.whole);
  };
  return all_symmetric(call.in) && all_symmetric(call.out);
}

uint64_t Heap::address_of(const void* pointer) const {
  const Region* region = region_at(pointer);
  if (region == nullptr) return 0;  // an empty block, which nobody looks up
  return region->address() + (number_of(pointer) - number_of(region->whole().data()));
}

std::byte* Heap::pointer_to(uint64_t address) const {
  const Region& region = *std::prev(by_address_.upper_bound(address))->second;
  return region.whole().data() + (address - region.address());
}

std::byte* Heap::locate(const char* role, ConstBuffer own, int rank, int peer) const {
  const std::scoped_lock lock(mutex_);
  const Region* region = region_at(own.data());
  if (region == nullptr || !contains(region->copy_of(rank), {own.data(), 0, DType::u8})) {
    reject("the {} is not in this rank's copy of an array from this communicator's allocate()",
           role);
  }
  const Bytes copy = region->copy_of(rank);
  const size_t offset = number_of(own.data()) - number_of(copy.data());
  if (!contains(copy, own)) {
    reject("the {}, {} bytes from offset {}, runs past the end of its array of {} bytes", role,
           own.bytes(), offset, copy.size());
  }
  return region->copy_of(peer).data() + offset;
}

}  // namespace unisono::internal
