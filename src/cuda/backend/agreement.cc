// Compares the ranks' lists of calls, and words the difference.
#include "cuda/backend/agreement.hpp"

#include "core/naming.hpp"
#include "core/token.hpp"
#include "os/process.hpp"

namespace unisono::internal {

std::string name_on_gpu(std::string_view name, uint64_t number) {
  return number != 0 ? fmt::format("{} #{} on the GPU", name, number)
                     : fmt::format("{} on the GPU", name);
}

// The descriptions of one batch of transfers.
struct Agreement::Exchange final : Completion {
  struct Side {
    bool is_send;
    int peer;
    ArrayRequest own;
    ArrayRequest sent;
  };

  void complete(std::optional<Error> error) override {
    has_failed = error.has_value();
    is_done = true;
  }

  std::vector<Side> sides;
  bool has_failed = false;
  std::atomic<bool> is_done{false};
};

Agreement::Agreement(const GpuRankInfo& info) : info_(info) {
  // The watchdog keeps the deadlines.
  Options quiet{.timeout = info.options.timeout, .warn_after = Millis::max()};
  quiet.name = kInternalGroup;
  group_ = info.control.split(0, 0, quiet, nullptr);
  info.steps().together([&] { thread_ = start_thread("unisono-agree", [this] { serve(); }); });
}

Agreement::~Agreement() {
  (std::scoped_lock(mutex_), has_ended_ = true);
  changed_.notify_all();
  group_->health().fail({Code::aborted, "a rank has left"});
  thread_.join();
  group_.reset();  // before the exchanges, which it may still complete
}

void Agreement::add(const Call& call, bool is_captured, uint64_t place) {
  const std::scoped_lock lock(mutex_);
  if (has_ended_) return;
  entries_.push_back({call.count, hash_label(call.label), place, call.checksum, call.root,
                      call.dtype, call.op, call.collective, is_captured,
                      call.in.list || call.out.list});
}

std::vector<int> Agreement::late_ranks() const {
  return has_ended_ ? std::vector<int>() : group_->health().late_ranks();
}

void Agreement::serve() {
  constexpr Millis kLongestDelay{5};
  const std::optional<Error> error = caught([&] {
    for (std::unique_lock lock(mutex_); !has_ended_;) {
      if (entries_.empty()) {
        changed_.wait_for(lock, kLongestDelay);
        continue;
      }
      lock.unlock();
      compare_batch();
      lock.lock();
    }
  });
  if (error && error->code() == Code::mismatch) info_.control.health().fail(*error);
  has_ended_ = true;
}

// A batch is what every rank has listed. Its calls are compared one by one only if its digests
// differ.
void Agreement::compare_batch() {
  struct Digest {
    uint64_t hash;
    uint64_t checksum;
  };
  const Steps steps(*group_, no_timeout);
  const auto length = static_cast<ptrdiff_t>(
      std::ranges::min(steps.gather([&] { return std::scoped_lock(mutex_), entries_.size(); })));
  std::unique_lock lock(mutex_);
  const std::vector<Entry> batch(entries_.begin(), entries_.begin() + length);
  entries_.erase(entries_.begin(), entries_.begin() + length);
  lock.unlock();

  Digest own{};
  for (const Entry& entry : batch) {
    for (const uint64_t field :
         {shape_of(entry.collective).uneven() ? 0 : entry.count, entry.label, entry.place,
          static_cast<uint64_t>(entry.root), static_cast<uint64_t>(entry.dtype),
          static_cast<uint64_t>(entry.op), static_cast<uint64_t>(entry.collective),
          static_cast<uint64_t>(entry.is_captured)})
      own.hash = scramble(own.hash + field + 1);
    own.checksum += entry.checksum * (own.hash | 1);
  }
  bool differs = false;
  uint64_t checksum = 0;
  for (const Digest theirs : steps.gather([&] { return own; })) {
    differs |= theirs.hash != own.hash;
    checksum += theirs.checksum;
  }
  for (size_t i = 0; (differs || checksum != 0) && i < batch.size(); ++i)
    compare(batch[i], agreed_ + i + 1);
  agreed_ += batch.size();
}

void Agreement::compare(const Entry& own, uint64_t number) const {
  const std::vector<Entry> all = Steps(*group_, no_timeout).gather([&] { return own; });
  const std::string prefix = name_on_gpu(shape_of(all[0].collective).name, number) + ": ";
  const auto require = [&](auto Entry::* field, FunctionRef<std::string(uint64_t)> says) {
    const auto value_of = [&](int rank) -> std::optional<uint64_t> {
      // A rank that passes only default-constructed buffers has no dtype.
      if (std::is_same_v<decltype(field), DType Entry::*> && all[rank].count == 0) return {};
      return static_cast<uint64_t>(all[rank].*field);
    };
    if (values_differ(value_of, group_->size()))
      throw mismatch_with_majority(value_of, group_->size(), prefix, says);
  };
  require(&Entry::collective,
          [](uint64_t value) { return fmt::format("called {}", kShapes.at(value).name); });
  require(&Entry::label, [](uint64_t hash) {
    return fmt::format("passed a label that hashes to {:06x}", hash >> 40);
  });
  require(&Entry::dtype, [](uint64_t value) {
    return fmt::format("passed dtype {}", to_string(static_cast<DType>(value)));
  });
  require(&Entry::op, [](uint64_t value) {
    const auto op = static_cast<Op>(value);
    return op == kVendorsOp ? "passed an op of its own"
                            : fmt::format("passed op {}", to_string(op));
  });
  require(&Entry::root, [](uint64_t value) { return fmt::format("passed root {}", value); });
  if (std::ranges::none_of(all, &Entry::has_lists))
    require(&Entry::count, [](uint64_t value) { return "passed " + name_elements(value); });
  require(&Entry::is_captured, [](uint64_t value) {
    return value != 0 ? "captured it in a graph" : "did not capture it";
  });
  require(&Entry::place, [](uint64_t hash) {
    return fmt::format("passed symmetric places that hash to {:06x}", hash >> 40);
  });
  uint64_t checksum = 0;
  for (const Entry& entry : all) checksum += entry.checksum;
  if (checksum != 0)
    throw Error(Code::mismatch, prefix + "the ranks differ on who sends how much to whom");
}

std::weak_ptr<void> Agreement::add(std::span<const Transfer> transfers) {
  const auto exchange = std::make_shared<Exchange>();
  for (const Transfer& transfer : transfers) {
    const ArrayRequest own{transfer.buffer().count(),
                           static_cast<uint64_t>(transfer.buffer().dtype())};
    if (transfer.peer() != any_source)
      exchange->sides.push_back({transfer.is_send(), transfer.peer(), own, own});
  }
  std::vector<Transfer> batch;
  for (Exchange::Side& side : exchange->sides) {
    const Buffer bytes(&side.sent, sizeof(side.sent), DType::u8);
    batch.push_back(side.is_send ? Transfer::send(bytes, side.peer)
                                 : Transfer::recv(bytes, side.peer));
  }
  const std::scoped_lock lock(mutex_);
  if (!batch.empty() && !caught([&] { group_->transfers().post(batch, no_timeout, *exchange); }))
    exchanges_.push_back(exchange);
  return exchange;
}

void Agreement::poll_transfers() {
  if (std::scoped_lock(mutex_), exchanges_.empty()) return;
  // A few looks, and no sleep.
  int looks = 0;
  caught([&] { group_->transfers().progress([&] { return ++looks > 8; }, [] {}); });

  const auto contents = [](ArrayRequest array) {
    return fmt::format("{} of {}", name_elements(array.count),
                       to_string(static_cast<DType>(array.dtype)));
  };
  const int rank = group_->rank();
  const std::scoped_lock lock(mutex_);
  exchanges_.remove_if([&](const std::shared_ptr<Exchange>& exchange) {
    if (!exchange->is_done) return false;
    for (const auto& [is_send, peer, own, sent] : exchange->sides) {
      if (exchange->has_failed || (own.count == sent.count && own.dtype == sent.dtype)) continue;
      info_.control.health().fail(
          {Code::mismatch,
           fmt::format("send on the GPU: rank {} sent {}, but rank {} expected {}", peer,
                       contents(sent), rank, contents(own)),
           {peer, rank}});
    }
    return true;
  });
}

}  // namespace unisono::internal
