// In the timeline each rank is a process, and each of its groups a thread. Calls that overlap, as
// async ones may, get further threads, since the calls of one thread must nest.
#include "trace/timeline.hpp"

#include <algorithm>
#include <fstream>
#include <map>
#include <memory>

#include <nlohmann/json.hpp>

#include <unisono/options.hpp>

#include "core/errors.hpp"
#include "core/text.hpp"
#include "os/trace_file.hpp"

namespace unisono::tools {
namespace {

using namespace internal;

struct TraceFile {
  explicit TraceFile(const std::filesystem::path& path) {
    std::ifstream file(path, std::ios::binary);
    if (!file) reject("{}", os_error("cannot read " + path.string()).what());
    file.read(reinterpret_cast<char*>(&header), sizeof(header));
    // A process that was killed as it created the file has recorded nothing.
    if (header.version == 0 && header.magic == decltype(header.magic)()) return;
    if (!file || header.magic != kTraceMagic) reject("{} is not a trace file", path.string());
    if (header.version != kTraceVersion) {
      reject("{} has version {} of the format, which needs a newer Unisono", path.string(),
             header.version);
    }
    ring = std::vector<TraceRecord>(std::min<uint64_t>(header.records, kTraceRecords));
    if (!file.read(reinterpret_cast<char*>(ring.data()),
                   static_cast<std::streamsize>(ring.size() * sizeof(TraceRecord))))
      reject("{} has been cut short", path.string());
    for (const TraceRecord& record : ring) {
      if (record.serial != 0 && record.arrival > 0) records.push_back(&record);
    }
    std::ranges::stable_sort(records, {}, &TraceRecord::arrival);
  }

  TraceHeader header{};
  std::vector<TraceRecord> ring;
  std::vector<const TraceRecord*> records;  // in order of arrival
};

class TimelineWriter {
  using Json = nlohmann::ordered_json;

 public:
  // `start` is the first time in any file, and `end` is where unfinished calls are drawn to.
  TimelineWriter(std::ostream& out, int64_t start, int64_t end)
      : out_(out), start_(start), end_(end) {}

  void add(const TraceFile& file) {
    std::map<int, Rank> ranks;
    for (const TraceRecord* record : file.records) {
      Rank& rank = ranks[record->job_rank];
      if (rank.id == 0) {
        rank.id = ++last_id_;
        describe("process_name", rank.id, 0, "name",
                 fmt::format("rank {} (pid {} on {})", record->job_rank, file.header.pid,
                             read_text(file.header.host)));
        describe("process_sort_index", rank.id, 0, "sort_index", record->job_rank);
      }
      add(*record, rank);
    }
  }

 private:
  struct Lane {
    int id;
    int64_t busy_until;
  };
  struct Rank {
    int id = 0;
    std::map<std::pair<uint64_t, std::string>, std::vector<Lane>> lanes;  // by group and title
  };

  void emit(const Json& event) {
    out_ << std::exchange(separator_, ",\n")
         << event.dump(-1, ' ', false, Json::error_handler_t::replace);
  }

  void describe(const char* what, int process, int thread, const char* key, const Json& value) {
    emit(
        {{"ph", "M"}, {"name", what}, {"pid", process}, {"tid", thread}, {"args", {{key, value}}}});
  }

  int lane_for(const TraceRecord& record, int64_t end, Rank& rank) {
    std::string title = read_text(record.group);
    if (title.empty()) title = fmt::format("group {:04x}", record.group_id >> 48);
    if ((record.flags & TraceRecord::kTransfer) != 0) title += ": transfers";
    if ((record.flags & TraceRecord::kOnStream) != 0) title += " on the GPU";
    std::vector<Lane>& lanes = rank.lanes[{record.group_id, title}];
    auto lane = std::ranges::find_if(
        lanes, [&](const Lane& each) { return each.busy_until <= record.arrival; });
    if (lane == lanes.end()) {
      lane = lanes.insert(lane, {++last_id_, 0});
      describe("thread_name", rank.id, lane->id, "name", title);
    }
    lane->busy_until = end;
    return lane->id;
  }

  void add(const TraceRecord& record, Rank& rank) {
    const int64_t end = std::max(record.end != 0 ? record.end.load() : end_, record.arrival);
    const std::string label = read_text(record.label);
    Json details{{"bytes", record.bytes}};
    if (record.sequence != 0) details["sequence"] = record.sequence;
    if (!label.empty()) details["label"] = label;
    if (record.algorithm != 0)
      details["algorithm"] = to_string(static_cast<Algorithm>(record.algorithm.load()));
    if (record.peer >= 0) details["peer"] = record.peer;
    if ((record.flags & TraceRecord::kFailed) != 0) details["failed"] = true;
    if (record.end == 0) details["unfinished"] = true;
    const int lane = lane_for(record, end, rank);
    emit({{"ph", "X"},
          {"name", read_text(record.call) + (label.empty() ? "" : ": " + label) +
                       (record.end == 0 ? " (unfinished)" : "")},
          {"pid", rank.id},
          {"tid", lane},
          {"ts", static_cast<double>(record.arrival - start_) / 1000},
          {"dur", static_cast<double>(end - record.arrival) / 1000},
          {"args", details}});
  }

  std::ostream& out_;
  int64_t start_;
  int64_t end_;
  int last_id_ = 0;
  const char* separator_ = "";
};

}  // namespace

std::vector<std::filesystem::path> find_trace_files(const std::vector<std::string>& paths) {
  std::vector<std::filesystem::path> files;
  for (const std::string& path : paths) {
    if (!std::filesystem::is_directory(path)) {
      files.emplace_back(path);
      continue;
    }
    for (const auto& entry : std::filesystem::directory_iterator(path)) {
      if (entry.path().extension() == kTraceSuffix) files.push_back(entry.path());
    }
  }
  if (files.empty())
    reject("{} has no trace files. Run the job with UNISONO_TRACE={}", paths.at(0), paths.at(0));
  for (std::filesystem::path& file : files) file = std::filesystem::weakly_canonical(file);
  std::ranges::sort(files);
  files.erase(std::unique(files.begin(), files.end()), files.end());
  return files;
}

// Reads each file twice, so as to hold only one at a time.
TimelineSummary write_timeline(const std::vector<std::filesystem::path>& files,
                               const std::filesystem::path& output) {
  if (output.extension() == kTraceSuffix) reject("the output would replace a trace file");
  TimelineSummary summary{.processes = files.size()};
  int64_t start = INT64_MAX;
  int64_t end = 0;
  for (const std::filesystem::path& path : files) {
    const TraceFile file(path);
    summary.calls += file.records.size();
    summary.overwritten += file.header.records - file.ring.size();
    for (const TraceRecord* record : file.records) {
      start = std::min(start, record->arrival);
      end = std::max({end, record->arrival, record->end.load()});
    }
  }

  std::ofstream out(output);
  out << "{\"displayTimeUnit\": \"ns\", \"traceEvents\": [\n";
  if (!out) throw os_error("cannot write " + output.string());
  // Nothing records how long a call hung, but it must not look like a quick one.
  TimelineWriter writer(out, start,
                        end + std::max<int64_t>((end - std::min(start, end)) / 10, 1'000'000));
  for (const std::filesystem::path& path : files) writer.add(TraceFile(path));
  if (!(out << "\n]}\n" << std::flush)) throw os_error("cannot write " + output.string());
  return summary;
}

}  // namespace unisono::tools
