#include "inspect/survey.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <fstream>
#include <map>
#include <memory>
#include <sstream>

#include "core/errors.hpp"
#include "core/naming.hpp"
#include "core/text.hpp"
#include "os/ancestry.hpp"
#include "os/handles.hpp"
#include "shm/layout.hpp"
#include "shm/lifeline.hpp"

namespace unisono::tools {
namespace {

using namespace internal;
namespace fs = std::filesystem;

struct ProcessStatus {
  explicit ProcessStatus(int id) : pid(id), own(ProcessId::of(std::to_string(id), id)) {
    std::ifstream file(fmt::format("/proc/{}/status", id));
    for (std::string line; std::getline(file, line);) {
      const std::string last = line.substr(line.rfind('\t') + 1);
      if (line.starts_with("State:")) is_stopped = last.starts_with('T') || last.starts_with('t');
      if (line.starts_with("State:")) is_running = !last.starts_with('Z');
      if (line.starts_with("PPid:")) parent = std::stoi(last);
      if (line.starts_with("NSpid:")) own.pid = std::stoi(last);
    }
  }

  int pid;
  ProcessId own;  // in a container, its pid differs
  int parent = 0;
  bool is_stopped = false;
  bool is_running = false;  // or stopped
};

struct SegmentFile {
  fs::path link;
  std::map<ProcessId, ProcessStatus> holders = {};
};

// Must tolerate entries that vanish, since processes and descriptors come and go during the scan.
template <class Visit>
void for_each_entry(const fs::path& folder, const Visit& visit) {
  std::error_code error;
  for (fs::directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error))
    visit(entry->path());
}

template <class Visit>
void for_each_process(const Visit& visit) {
  for_each_entry("/proc", [&](const fs::path& process) {
    const std::string name = process.filename();
    if (name.find_first_not_of("0123456789") == std::string::npos) visit(std::stoi(name), process);
  });
}

std::map<ino_t, SegmentFile> find_segment_files() {
  const std::string target = fmt::format("/memfd:{} (deleted)", kSegmentLabel);
  std::map<ino_t, SegmentFile> files;
  for_each_process([&](int pid, const fs::path& process) {
    for_each_entry(process / "fd", [&](const fs::path& link) {
      std::error_code ignored;
      struct stat status{};
      if (fs::read_symlink(link, ignored) != target || stat(link.c_str(), &status) != 0) return;
      const ProcessStatus holder(pid);
      files.try_emplace(status.st_ino, link).first->second.holders.emplace(holder.own, holder);
    });
  });
  return files;
}

std::optional<ProcessStatus> find_process(ProcessId id) {
  static const uint32_t own_namespace = ProcessId::own().pid_namespace;
  if (id.pid_namespace == own_namespace) return ProcessStatus(id.pid);
  std::optional<ProcessStatus> found;
  for_each_process([&](int pid, const fs::path& /*process*/) {
    if (ProcessId::of(std::to_string(pid), id.pid) == id && ProcessStatus(pid).own == id)
      found.emplace(pid);
  });
  return found;
}

Millis age_of(int pid) {
  // The start is the 22nd field, and the name, which is the second, may hold anything.
  const std::string stat = read_process_file(std::to_string(pid), "stat");
  std::istringstream fields(stat.substr(stat.rfind(')') + 1));
  std::string skipped;
  for (int field = 3; field < 22; ++field) fields >> skipped;
  double start = 0;
  double now = 0;
  if (!(fields >> start) || !(std::ifstream("/proc/uptime") >> now)) return Millis(0);
  return Millis(std::llround(1000 * (now - (start / static_cast<double>(sysconf(_SC_CLK_TCK))))));
}

bool descends_from(int pid, int ancestor) {
  while (pid > 0 && pid != ancestor) pid = ProcessStatus(pid).parent;
  return pid == ancestor;
}

template <class T>
std::unique_ptr<T> read_at(const Fd& file, uint64_t offset) {
  auto value = std::make_unique<T>();
  const ssize_t length = pread(file.get(), value.get(), sizeof(T), static_cast<off_t>(offset));
  return std::cmp_equal(length, sizeof(T)) ? std::move(value) : nullptr;
}

RankReport::Life life_in(const RankState& state, const std::optional<ProcessStatus>& holder) {
  using enum RankReport::Life;
  if (state.presence == Presence::absent) return absent;
  if (state.presence == Presence::left) return left;
  if (state.presence == Presence::dead || Lifeline::has_died(state.lifeline)) return dead;
  return holder && holder->is_stopped ? stopped : running;
}

struct ThisHost {
  ThisHost() {
    std::array<char, 256> text{};
    gethostname(text.data(), text.size() - 1);
    name = text.data();
    std::string boot;
    std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
    id = fmt::format("{:016x}", public_id(digest(boot)));
  }

  std::string name;
  std::string id;  // of its kernel. Hosts may share a name
};

void add_wait(const PublishedWait& wait, WaitReport::Kind kind, RankReport& report) {
  if (wait.since == 0) return;
  const std::vector<char> name(wait.name.begin(), wait.name.end());
  const auto peers =
      std::span(wait.peers).first(std::min<size_t>(wait.peer_count, wait.peers.size()));
  report.waits.push_back({kind,
                          read_text(name),
                          Millis(ticks() - wait.since),
                          wait.sequence,
                          {peers.begin(), peers.end()},
                          wait.is_async});
}

void find_waits(const RankState& state, const Header& header, RankReport& report) {
  using Doing = RankReport::Doing;
  using Kind = WaitReport::Kind;
  const Millis delayed(ticks() - state.delayed_since);
  if (header.is_formed == 0) {
    report.doing = Doing::connect;
    return report.waits.push_back(
        {Kind::connect, "connect", std::chrono::duration_cast<Millis>(report.totals.elapsed)});
  }
  if (state.shrinking == Shrinking::called) {
    report.doing = Doing::shrink;
    return report.waits.push_back({Kind::shrink, "shrink", delayed});
  }
  const bool is_in_call = report.sequence != state.returned;
  if (is_in_call && state.delayed_call == state.last_call)
    report.waits.push_back(
        {Kind::collective, report.call, delayed, report.sequence, {}, state.activity.is_on_helper});
  add_wait(state.activity.for_transfers, Kind::transfer, report);
  add_wait(state.activity.for_signal, Kind::transfer, report);
  for (const WaitReport& wait : report.waits) {
    if (wait.kind == Kind::collective || !wait.is_async) report.totals.waited += wait.waited;
  }
  report.doing = is_in_call                                    ? Doing::collective
                 : state.is_blocked() || !report.waits.empty() ? Doing::transfer
                 : state.activity.for_stream.since != 0        ? Doing::stream
                                                               : Doing::nothing;
  add_wait(state.activity.for_stream, Kind::stream, report);
}

RankReport report_on(const RankState& state, int index, const Header& header,
                     const SegmentFile& file) {
  static const ThisHost host;
  const auto found = file.holders.find(state.id);
  std::optional<ProcessStatus> holder;
  if (found != file.holders.end()) holder = found->second;
  // Early in connect, only rank 0 has the file.
  if (!holder && header.is_formed == 0 && state.id.pid != 0) holder = find_process(state.id);
  RankReport report{header.size != 0 ? state.rank.load() : index};
  report.life = life_in(state, holder);
  report.job_rank = state.id.pid != 0 || state.job_rank != 0 ? state.job_rank : report.rank;
  report.host = host.name;
  if (state.id.pid != 0) report.pid = holder ? holder->pid : state.id.pid;
  if (report.pid)
    report.process = fmt::format("{}/{}/{}", host.id, state.id.pid_namespace, state.id.pid);
  report.enqueued = state.enqueued;
  report.totals = state.statistics();
  report.sequence = number_of_call(state.last_call);
  if (const size_t kind = state.last_call & 0xff; report.sequence != 0 && kind < kShapes.size())
    report.call = kShapes[kind].name;
  if (report.is_alive()) find_waits(state, header, report);
  return report;
}

// A file may hold several groups, because each shrink appends a segment to it. A segment that
// all its ranks have left is a hole.
void read_groups(const SegmentFile& file, Survey& found) {
  const Fd memory(open(file.link.c_str(), O_RDONLY | O_CLOEXEC));
  for (uint64_t start = 0; memory.get() >= 0;) {
    start = lseek(memory.get(), static_cast<off_t>(start), SEEK_DATA);
    const auto header = read_at<Header>(memory, start);
    if (!header || header->version == 0) return;
    if (header->version != kProtocolVersion) return void(++found.other_versions);
    const int local_size = std::min<int>(header->local_size, kMaxRanksPerHost);
    GroupReport group{std::max<int>(header->size, local_size)};
    for (int index = 0; index < local_size; ++index) {
      const auto state = read_at<RankState>(
          memory, start + states_offset(local_size) + (index * sizeof(RankState)));
      if (!state) return;
      group.ranks.push_back(report_on(*state, index, *header, file));
      if (state->group_id != 0) group.id = fmt::format("{:016x}", state->group_id);
      if (group.name.empty()) group.name = read_text(state->group_name);
      if (std::cmp_not_equal(header->first_to_fail.load(), index + 1)) continue;
      const Error failure = state->failure.unpack();
      group.failure = failure.what();
      if (failure.code() == Code::timeout)
        group.timed_out_on.assign(failure.ranks().begin(), failure.ranks().end());
    }
    if (group.name != kInternalGroup && std::ranges::any_of(group.ranks, &RankReport::is_alive))
      found.groups.push_back(std::move(group));
    if (header->successor_at <= start) return;
    start = header->successor_at;
  }
}

}  // namespace

bool is_running(int pid) { return ProcessStatus(pid).is_running; }

std::optional<Unconnected> find_unconnected(std::optional<int> pid) {
  if (pid) return Unconnected{*pid, age_of(*pid)};
  std::optional<Unconnected> oldest;
  for_each_process([&](int each, const fs::path& /*process*/) {
    const Ancestor process{each, {}, read_process_file(std::to_string(each), "environ")};
    const auto has = [&](const char* name) { return !process.variable(name).empty(); };
    const bool is_rank = std::ranges::any_of(
        std::array{"UNISONO_RANK", "RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_STEP_ID"},
        has);
    if (is_rank && !descends_from(getpid(), each) && (!oldest || age_of(each) > oldest->age))
      oldest = {each, age_of(each)};
  });
  return oldest;
}

Survey survey(std::optional<int> pid) {
  if (pid && !fs::exists(fmt::format("/proc/{}", *pid))) reject("there is no process {}", *pid);
  Survey found;
  for (const auto& [inode, file] : find_segment_files()) {
    Survey in_file;
    read_groups(file, in_file);
    std::vector<int> users;
    users.reserve(file.holders.size());
    for (const auto& [id, holder] : file.holders) users.push_back(holder.pid);
    for (const GroupReport& group : in_file.groups) {
      for (const RankReport& rank : group.ranks) {
        if (rank.doing == RankReport::Doing::connect) users.push_back(rank.pid.value_or(0));
      }
    }
    if (pid && std::ranges::none_of(users, [&](int user) { return descends_from(user, *pid); }))
      continue;
    for (GroupReport& group : in_file.groups) found.add(std::move(group));
    found.other_versions += in_file.other_versions;
  }
  return found;
}

}  // namespace unisono::tools
