// Records one rank's calls in its process's trace file.
#pragma once

#include <memory>
#include <span>

#include <unisono/options.hpp>

#include "core/call.hpp"
#include "os/trace_file.hpp"

namespace unisono::internal {

// A call that has been recorded as begun. An empty one does nothing.
class TraceSpan {
 public:
  TraceSpan() = default;
  TraceSpan(TraceRecord& record, uint64_t serial) : record_(&record), serial_(serial) {}

  void set_algorithm(Algorithm algorithm) const;
  void end(bool failed) const;

 private:
  // A call may outlast its record, if the ring goes round meanwhile.
  bool has_record() const { return record_ != nullptr && record_->serial == serial_; }

  TraceRecord* record_ = nullptr;
  uint64_t serial_ = 0;
};

// Thread-safe.
class Tracer {
 public:
  // Returns null unless UNISONO_TRACE is set. `options` must outlive the Tracer.
  static std::unique_ptr<Tracer> open(const Options& options, uint64_t group_id, int rank);

  Tracer(std::byte* file, const Options& options, uint64_t group_id, int rank)
      : file_(file), options_(options), group_id_(group_id), rank_(rank) {}

  TraceSpan begin(const Call& call, uint64_t sequence, uint32_t flags = 0) const;
  TraceSpan begin(std::span<const Transfer> transfers, uint32_t flags = 0) const;

 private:
  TraceSpan add(std::string_view call, std::string_view label, size_t bytes, uint64_t sequence,
                int peer, uint32_t flags) const;

  std::byte* file_;  // stays mapped until the process ends
  const Options& options_;
  uint64_t group_id_;
  int rank_;
};

}  // namespace unisono::internal
