// Creates a process's trace file, and writes records into it.
#include "os/tracer.hpp"

#include <fcntl.h>
#include <sys/resource.h>
#include <unistd.h>

#include <filesystem>
#include <map>
#include <mutex>

#include "core/errors.hpp"
#include "core/naming.hpp"
#include "core/text.hpp"
#include "os/handles.hpp"
#include "os/private_file.hpp"

namespace unisono::internal {
namespace {

int64_t wall_clock_nanos() {
  return std::chrono::nanoseconds(std::chrono::system_clock::now().time_since_epoch()).count();
}

// The blocks are allocated at once. Otherwise a full disk would be a SIGBUS in some later call.
Mapping create_trace_file(const std::filesystem::path& folder) {
  constexpr size_t kBytes = sizeof(TraceHeader) + (kTraceRecords * sizeof(TraceRecord));
  const std::string action =
      fmt::format("UNISONO_TRACE: cannot write a trace in {}", quote(folder.string(), 200));
  rlimit most{};
  if (getrlimit(RLIMIT_FSIZE, &most) == 0 && most.rlim_cur < kBytes) throw os_error(action, EFBIG);
  std::error_code error;
  std::filesystem::create_directories(folder, error);
  if (error) throw os_error(action, error.value());

  const Token name = random_token();
  const auto path =
      folder / fmt::format("{}-{}{}", getpid(), to_hex(std::span(name).first(4)), kTraceSuffix);
  const Fd file(::open(path.c_str(), O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0600));
  if (!file) throw os_error(action);
  if (const int number = posix_fallocate(file.get(), 0, kBytes); number != 0) {
    unlink(path.c_str());
    throw os_error(action, number);
  }
  Mapping mapping(file, kBytes);
  auto* header = new (mapping.data()) TraceHeader{kTraceMagic, kTraceVersion, getpid(), {}, {}};
  gethostname(header->host.data(), header->host.size());
  return mapping;
}

}  // namespace

void TraceSpan::set_algorithm(Algorithm algorithm) const {
  if (has_record()) record_->algorithm = static_cast<uint32_t>(algorithm);
}

void TraceSpan::end(bool failed) const {
  if (!has_record()) return;
  if (failed) record_->flags |= TraceRecord::kFailed;
  record_->end = wall_clock_nanos();
}

std::unique_ptr<Tracer> Tracer::open(const Options& options, uint64_t group_id, int rank) {
  const std::string given = environment_variable("UNISONO_TRACE").value_or("off");
  const std::optional<bool> is_on = parse_switch(given);
  if (is_on == false || options.name == kInternalGroup) return nullptr;
  const std::string folder = is_on ? "traces" : typed_path(given);
  struct Files {
    std::mutex mutex;
    std::map<std::string, Mapping> by_folder;
  };
  auto& files = per_process<Files>();
  const std::scoped_lock lock(files.mutex);
  Mapping& file = files.by_folder[folder];
  if (file.data() == nullptr) file = create_trace_file(folder);
  return std::make_unique<Tracer>(file.data(), options, group_id, rank);
}

TraceSpan Tracer::begin(const Call& call, uint64_t sequence, uint32_t flags) const {
  return add(call.shape().name, call.label, call.bytes(), sequence, -1, flags);
}

TraceSpan Tracer::begin(std::span<const Transfer> transfers, uint32_t flags) const {
  size_t bytes = 0;
  for (const Transfer& transfer : transfers) bytes += transfer.buffer().bytes();
  const int peer = transfers.size() == 1 ? job_rank_of(options_, transfers[0].peer()) : -1;
  return add(name_batch(transfers), {}, bytes, 0, peer, flags | TraceRecord::kTransfer);
}

TraceSpan Tracer::add(std::string_view call, std::string_view label, size_t bytes,
                      uint64_t sequence, int peer, uint32_t flags) const {
  auto* header = reinterpret_cast<TraceHeader*>(file_);
  const uint64_t serial = ++header->records;
  TraceRecord& record = reinterpret_cast<TraceRecord*>(header + 1)[(serial - 1) % kTraceRecords];
  std::ignore = record.serial.exchange(0);
  record.arrival = wall_clock_nanos();
  record.end = 0;
  record.bytes = bytes;
  record.sequence = sequence;
  record.group_id = group_id_;
  record.job_rank = job_rank_of(options_, rank_);
  record.peer = peer;
  record.flags = flags;
  record.algorithm = 0;
  write_text(call, record.call);
  write_text(options_.name, record.group);
  write_text(label, record.label);
  record.serial = serial;
  return {record, serial};
}

}  // namespace unisono::internal
