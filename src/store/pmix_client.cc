// Loads libpmix, and makes its calls.
#include "store/pmix_client.hpp"

#include <dlfcn.h>

#include <cstdlib>

#include "core/errors.hpp"
#include "core/limits.hpp"
#include "core/text.hpp"
#include "os/ancestry.hpp"
#include "os/library.hpp"

namespace unisono::internal {
namespace {

constexpr const char* kWithoutPmix =
    "pass UNISONO_STORE=tcp://FIRST_HOST:PORT and UNISONO_TOKEN to all ranks, and under prterun "
    "also UNISONO_RANK=$PMIX_RANK and UNISONO_SIZE";

// Prefers the copy that this process has loaded, and then the launcher's. An MPI that is loaded
// later gets the same copy, and may not work with another.
Library open_pmix_library() {
  constexpr const char* kFile = "libpmix.so.2";
  for (const Ancestor& ancestor : read_ancestry()) {
    const std::string path = ancestor.mapped_file(kFile);
    std::optional<Library> library;
    if (!path.empty()) caught([&] { library.emplace("PMIx", path.c_str(), ""); });
    if (library) return *library;
  }
  return {"PMIx", kFile, fmt::format("Install libpmix2, or {}", kWithoutPmix)};
}

const pmix::Functions& libpmix() {
  static const pmix::Functions loaded = [] {
    const Library library = open_pmix_library();
    pmix::Functions functions{};
    library.find(functions.get_version, "PMIx_Get_version");
    library.find(functions.error_string, "PMIx_Error_string");
    library.find(functions.init, "PMIx_Init");
    library.find(functions.finalize, "PMIx_Finalize");
    library.find(functions.get, "PMIx_Get");
    library.find(functions.publish, "PMIx_Publish");
    library.find(functions.unpublish, "PMIx_Unpublish");
    library.find(functions.lookup, "PMIx_Lookup");
    return functions;
  }();
  return loaded;
}

void check_pmix(int status, const char* function) {
  if (status == pmix::kSuccess) return;
  throw Error(Code::system, fmt::format("connect: {} failed with {}. To do without PMIx, {}",
                                        function, libpmix().error_string(status), kWithoutPmix));
}

// Whether this process has loaded Open MPI 4, and has yet to call MPI_Init. Both questions may be
// asked before that call.
bool open_mpi_4_is_yet_to_start() {
  const std::unique_ptr<void, int (*)(void*)> mpi(dlopen("libmpi.so.40", RTLD_LAZY | RTLD_NOLOAD),
                                                  dlclose);
  if (!mpi) return false;
  std::array<char, 8192> version{};
  int length = 0;
  int has_started = 1;
  reinterpret_cast<int (*)(char*, int*)>(dlsym(mpi.get(), "MPI_Get_library_version"))(
      version.data(), &length);
  reinterpret_cast<int (*)(int*)>(dlsym(mpi.get(), "MPI_Initialized"))(&has_started);
  return has_started == 0 && std::string_view(version.data()).starts_with("Open MPI v4.");
}

using PmixAllocation = std::unique_ptr<void, void (*)(void*)>;

// Frees what libpmix has allocated for the value.
std::string take_pmix_value(const pmix::Value& value) {
  if (value.type == pmix::kUint32) return std::to_string(value.uint32);
  if (value.type != pmix::kString || value.string == nullptr) return "";
  const PmixAllocation owner(value.string, std::free);
  return value.string;
}

pmix::Key to_pmix_key(const std::string& text) {
  pmix::Key key{};
  if (text.size() >= key.size()) reject("a PMIx key of {} bytes is too long", text.size());
  text.copy(key.data(), text.size());
  return key;
}

}  // namespace

bool PmixClient::run(Millis timeout, std::function<void()> request) {
  const Deadline deadline(timeout);
  const auto left = [&] { return deadline.left(std::chrono::hours(1)); };
  const std::unique_lock lock(mutex_, std::chrono::system_clock::now() + left());
  if (!lock) return false;
  bool is_free = true;
  if (task_) caught([&] { is_free = task_->ends_within(left()); });
  return is_free && task_.emplace(std::move(request)).ends_within(left());
}

void PmixClient::release() {
  if (!open_mpi_4_is_yet_to_start()) disconnect();
}

std::string PmixClient::get(const char* key) {
  connect();
  pmix::Value* value = nullptr;
  check_pmix(libpmix().get(&job_, key, nullptr, 0, &value), "PMIx_Get");
  const PmixAllocation owner(value, std::free);
  return take_pmix_value(*value);
}

void PmixClient::publish(const std::string& key, std::string value) {
  connect();
  pmix::Info entry{to_pmix_key(key), 0, {}};
  std::array<char*, 2> keys{entry.key.data(), nullptr};
  libpmix().unpublish(keys.data(), nullptr, 0);  // may fail if the key is new
  entry.value.type = pmix::kString;
  entry.value.string = value.data();
  check_pmix(libpmix().publish(&entry, 1), "PMIx_Publish");
}

std::string PmixClient::look_up(const std::string& key) {
  connect();
  pmix::Published entry{{}, to_pmix_key(key), {}};
  const int status = libpmix().lookup(&entry, 1, nullptr, 0);
  if (status != pmix::kNotFound) check_pmix(status, "PMIx_Lookup");
  return take_pmix_value(entry.value);
}

void PmixClient::connect() {
  if (is_connected_) return;
  // Without a server, libpmix carries on as a job of one process. Another PMIx_Init would then
  // succeed, and PMIx_Finalize would crash.
  if (init_status_ != pmix::kUnreachable) init_status_ = libpmix().init(&job_, nullptr, 0);
  check_pmix(init_status_, "PMIx_Init");
  job_.rank = pmix::kWholeJob;
  is_connected_ = true;
  [[maybe_unused]] static const int registered = std::atexit([] {
    if (auto& own = per_process<PmixClient>(); own.is_connected_) own.disconnect();
  });
}

void PmixClient::disconnect() {
  const auto finalize = [this] {
    if (is_connected_.exchange(false)) libpmix().finalize(nullptr, 0);
  };
  // A server that does not answer delays the caller only this long.
  caught([&] { run(Millis(3000), finalize); });
}

PmixJob ask_pmix_for_job(SupervisedWait& wait) {
  auto& client = per_process<PmixClient>();
  const auto job = std::make_shared<PmixJob>();
  const auto failure = std::make_shared<std::optional<Error>>();
  // A try that outlasts its time leaves its outcome for the next.
  const auto ask = [&client, job, failure] {
    const auto number = [&](const char* key) {
      return parse_int(key, client.get(key), 1, kMaxRanks);
    };
    if (job->size == 0 && !*failure)
      *failure = caught([&] { *job = {number(pmix::kJobSize), number(pmix::kLocalSize)}; });
  };
  std::optional<Error> error = caught([&] {
    wait.poll_until([&] { return client.run(Millis(50), ask); },
                    [] { return Absence{"connect", {}, "", "the launcher's PMIx server"}; });
  });
  if (!error) error = *failure;
  client.release();
  if (error) throw Error(*error);
  return *job;
}

std::string pmix_version() { return libpmix().get_version(); }

}  // namespace unisono::internal
