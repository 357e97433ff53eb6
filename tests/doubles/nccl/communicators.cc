// The NCCL double's communicators: init, split, finalize, destroy and abort, and error reporting.
#include <netinet/in.h>

#include <cstring>
#include <list>
#include <mutex>
#include <utility>

#include "double.hpp"

using namespace nccl_double;
using simulator::has_defect;

namespace {

std::mutex comms_mutex;
auto& all_comms = *new std::list<ncclComm>();
std::atomic<int> live{0};
std::atomic<int> last_max_ctas{NCCL_CONFIG_UNDEF_INT};
std::atomic<int> last_split_share{NCCL_CONFIG_UNDEF_INT};
std::atomic<const char*> last_error{""};  // as in NCCL, one for the whole process

// Laid out as NCCL's own. Its address is that of a root, which the double does without.
struct Handle {
  uint64_t magic;
  sockaddr_in root;
  std::array<char, 12> rest_of_address;
  int ranks;
};

std::atomic<int> ending{0};
// As the process exits, NCCL's own state is destroyed.
const std::unique_ptr<void, void (*)(void*)> at_exit(&ending, [](void* /*ending*/) {
  require(ending == 0, "the process exits while a thread is inside NCCL");
});

// Validates `given` and copies it to `config`, unless it is null. An older caller's struct is
// shorter.
ncclResult_t parse(const ncclConfig_t* given, ncclConfig_t& config) {
  if (given == nullptr) return ncclSuccess;
  size_t size = 0;
  std::memcpy(&size, given, sizeof(size));
  const ncclConfig_t unset = NCCL_CONFIG_INITIALIZER;
  config = unset;
  config.magic = config.version = 0;
  std::memcpy(&config, given, std::min(size, sizeof(config)));
  if (config.magic != unset.magic) return fail(ncclInvalidArgument, "the config is uninitialised");
  require(config.version >= NCCL_VERSION(2, 17, 0), "NCCL ignores most of so old a config");
  require(config.version < NCCL_VERSION(2, 28, 0) || size >= sizeof(config),
          "the config is too short for its version");
  const auto within = [](int value, int least, int most) {
    return value == NCCL_CONFIG_UNDEF_INT || (value >= least && value <= most);
  };
  if (!within(config.minCTAs, 1, INT_MAX) || !within(config.maxCTAs, 1, INT_MAX) ||
      config.minCTAs > config.maxCTAs)
    return fail(ncclInvalidArgument, "minCTAs and maxCTAs must be positive, and in order");
  if (!within(config.blocking, 0, 1) || !within(config.splitShare, 0, 1) ||
      !within(config.cgaClusterSize, 0, INT_MAX))
    return fail(ncclInvalidArgument, "blocking, splitShare or cgaClusterSize is out of range");
  require(config.blocking != 0 || !has_defect("nccl_2_26"),
          "before 2.27, other threads race with a non-blocking call's thread-local state");
  last_max_ctas = config.maxCTAs;
  last_split_share = config.splitShare;
  return ncclSuccess;
}

ncclComm* create(CUcontext context, const ncclConfig_t& config) {
  const std::scoped_lock lock(comms_mutex);
  ncclComm& comm = all_comms.emplace_back();
  comm.context = context;
  comm.config = config;
  return ++live, &comm;
}

void end(ncclComm& comm) {
  for (Pause pause; comm.running;) pause();
  forget_registrations(comm);
  comm.area.reset();
  comm.ended = true;
  --live;
}

ncclResult_t check_devices(std::span<const Entry> entries) {
  for (const Entry& entry : entries) {
    if (std::ranges::count(entries, entry.device, &Entry::device) > 1)
      return fail(ncclInvalidUsage, "duplicate GPU: two ranks are on one device");
  }
  return ncclSuccess;
}

void place(ncclComm& child, const ncclComm& parent, std::span<const Entry> entries) {
  std::vector<int> members;
  for (int rank = 0; rank < parent.size; ++rank) {
    if (entries[rank].color == entries[parent.rank].color) members.push_back(rank);
  }
  std::ranges::sort(members, {}, [&](int rank) { return std::pair(entries[rank].key, rank); });
  child.size = static_cast<int>(members.size());
  child.rank = static_cast<int>(std::ranges::find(members, parent.rank) - members.begin());
  child.area = Area::open(parent.area, entries[members[0]].area);
}

ncclResult_t state_of(const ncclComm& comm) {
  if (comm.state != ncclSuccess) return comm.state;
  if (comm.pending) return ncclInProgress;
  return has_defect("nccl_async") ? fail(ncclRemoteError, "a simulated remote failure")
                                  : ncclSuccess;
}

}  // namespace

std::function<ncclResult_t()> nccl_double::meet(
    ncclComm& comm, int color, int key, std::function<ncclResult_t(std::span<const Entry>)> then) {
  for (const auto& [defect, result] :
       {std::pair("nccl_init", ncclSystemError), std::pair("nccl_internal", ncclInternalError),
        std::pair("nccl_cuda", ncclUnhandledCudaError)}) {
    if (has_defect(defect)) return [code = result] { return fail(code, "a simulated failure"); };
  }
  const unsigned round = ++comm.rounds;
  std::span<Entry> entries;
  if (comm.area) {
    entries = std::span(comm.area->shared().entries[round % 2]).first(comm.size);
    Entry& own = entries[comm.rank];
    require(own.round < round, "two callers claim one rank, or a unique id was used twice");
    own.size = comm.size;
    own.device = comm.context->device;
    own.color = color;
    own.key = key;
    own.area = comm.area->reserve();
    own.round = round;
  }
  return [&comm, entries, round, then = std::move(then)] {
    if (*comm.aborted) return fail(ncclInternalError, "the set-up was aborted");
    const auto is_in = [&](const Entry& entry) {
      return entry.round == round && entry.size == comm.size;
    };
    return !entries.empty() && std::ranges::all_of(entries, is_in) ? then(entries) : ncclInProgress;
  };
}

ncclResult_t nccl_double::fail(ncclResult_t result, const char* text) {
  return last_error = text, result;
}

ncclResult_t nccl_double::check_ready(const ncclComm& comm) {
  const ncclResult_t state = state_of(comm);
  return state == ncclInProgress
             ? fail(ncclInvalidArgument, "the communicator's previous call is still in progress")
             : state;
}

ncclResult_t nccl_double::advance(ncclComm& comm) {
  if (!comm.pending || comm.state != ncclSuccess) return comm.state;
  const ncclResult_t result = comm.pending();
  if (result == ncclInProgress) return result;
  comm.pending = nullptr;
  return comm.state = result;
}

ncclResult_t ncclGetVersion(int* version) {
  if (version == nullptr) return fail(ncclInvalidArgument, "the version's address is null");
  *version = has_defect("nccl_old")    ? NCCL_VERSION(2, 10, 3)
             : has_defect("nccl_2_26") ? NCCL_VERSION(2, 26, 6)
                                       : NCCL_VERSION_CODE;
  return ncclSuccess;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* uniqueId) {
  if (uniqueId == nullptr) return fail(ncclInvalidArgument, "the id's address is null");
  if (has_defect("nccl_no_id")) return fail(ncclInternalError, "no socket interface found");
  const Id id = Area::create();
  Handle handle{id.nonce, {AF_INET, htons(1), {htonl(INADDR_LOOPBACK)}, {}}, {}, 0};
  std::memcpy(handle.rest_of_address.data(), &id, offsetof(Id, nonce));
  *uniqueId = {};
  return std::memcpy(uniqueId, &handle, sizeof(handle)), ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int nranks, ncclUniqueId commId, int rank,
                                    ncclConfig_t* config) {
  if (comm == nullptr) return fail(ncclInvalidArgument, "the communicator's address is null");
  *comm = nullptr;
  if (rank < 0 || rank >= nranks) return fail(ncclInvalidArgument, "the rank is out of range");
  require(nranks <= kMostRanks, "so many ranks are not simulated");
  ncclConfig_t parsed = NCCL_CONFIG_INITIALIZER;
  if (const ncclResult_t result = parse(config, parsed)) return result;
  CUcontext context = simulator::current_context();
  if (context == nullptr) cuDevicePrimaryCtxRetain(&context, 0);  // the runtime's default
  Handle handle{};
  std::memcpy(&handle, &commId, sizeof(handle));
  Id id{0, 0, handle.magic};
  std::memcpy(&id, handle.rest_of_address.data(), offsetof(Id, nonce));
  ncclComm& made = *(*comm = create(context, parsed));
  made.rank = rank;
  made.size = nranks;
  made.area = Area::open(id);
  return call(&made, [&] { return made.pending = meet(made, 0, 0, check_devices), ncclSuccess; });
}

ncclResult_t ncclCommInitRank(ncclComm_t* comm, int nranks, ncclUniqueId commId, int rank) {
  return ncclCommInitRankConfig(comm, nranks, commId, rank, nullptr);
}

ncclResult_t ncclCommInitRankScalable(ncclComm_t* newcomm, int nranks, int myrank, int /*nId*/,
                                      ncclUniqueId* commIds, ncclConfig_t* config) {
  return ncclCommInitRankConfig(newcomm, nranks, commIds[0], myrank, config);
}

ncclResult_t ncclCommInitAll(ncclComm_t* comm, int ndev, const int* devlist) {
  ncclUniqueId id;
  ncclGetUniqueId(&id);
  ncclGroupStart();
  for (int rank = 0; rank < ndev; ++rank) {
    CUcontext context = nullptr;
    cuDevicePrimaryCtxRetain(&context, devlist != nullptr ? devlist[rank] : rank);
    cuCtxPushCurrent(context);
    ncclCommInitRank(&comm[rank], ndev, id, rank);
    cuCtxPopCurrent(&context);
  }
  return ncclGroupEnd();
}

// NOLINTBEGIN(misc-misplaced-const): as nccl.h has them
ncclResult_t ncclCommCount(const ncclComm_t comm, int* count) {
  require(!comm->ended, "a communicator was used after it was aborted or destroyed");
  return *count = comm->size, ncclSuccess;
}

ncclResult_t ncclCommUserRank(const ncclComm_t comm, int* rank) {
  return *rank = comm->rank, ncclSuccess;
}
// NOLINTEND(misc-misplaced-const)

// As in NCCL, a non-blocking split returns ncclSuccess while its parent is still in progress, and
// one that fails or is aborted later still delivers a child, for the caller to abort.
ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t* newcomm,
                           ncclConfig_t* config) {
  const ncclResult_t started = call(comm, [&] {
    if (newcomm == nullptr) return fail(ncclInvalidArgument, "the child's address is null");
    if (const ncclResult_t result = check_ready(*comm)) return result;
    require(!comm->finalized, "a communicator was used after it was finalized");
    *newcomm = nullptr;
    ncclComm* child = nullptr;
    if (color != NCCL_SPLIT_NOCOLOR) {
      ncclConfig_t parsed = comm->config;
      if (const ncclResult_t result = parse(config, parsed)) return result;
      child = create(comm->context, parsed);
      if (comm->config.splitShare == 1) child->aborted = comm->aborted;
    }
    const auto meeting = meet(*comm, color, key, [=](std::span<const Entry> entries) {
      if (child != nullptr) place(*child, *comm, entries);
      return ncclSuccess;
    });
    comm->pending = [=] {
      const ncclResult_t result = meeting();
      if (result == ncclInProgress) return result;
      if (child != nullptr) child->state = result;
      return std::atomic_ref(*newcomm).store(child), result;
    };
    return ncclSuccess;
  });
  return started == ncclInProgress ? ncclSuccess : started;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* asyncError) {
  if (comm == nullptr || asyncError == nullptr) return fail(ncclInvalidArgument, "a null argument");
  const std::unique_lock lock(comm->inside, std::try_to_lock);
  if (!lock)
    return *asyncError = comm->config.blocking != 0 ? ncclSuccess : ncclInProgress, ncclSuccess;
  require(!comm->ended, "a communicator was used after it was aborted or destroyed");
  if (std::exchange(comm->polled, true)) advance(*comm);
  return *asyncError = state_of(*comm), ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  if (comm == nullptr) return ncclSuccess;
  return call(comm, [&] {
    if (const ncclResult_t result = check_ready(*comm)) return result;
    if (std::exchange(comm->finalized, true)) return fail(ncclInvalidArgument, "finalized twice");
    if (comm->config.blocking == 0) {
      // NCCL's own thread does this, in the default capture mode.
      const std::jthread own([&] {
        cuCtxPushCurrent(comm->context);
        cuStreamQuery(nullptr);
      });
    }
    comm->pending = [=] { return comm->finished == comm->issued ? ncclSuccess : ncclInProgress; };
    return ncclSuccess;
  });
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  if (comm == nullptr) return ncclSuccess;
  const CallGuard guard(*comm);
  if (const ncclResult_t result = *comm->aborted ? ncclSuccess : check_ready(*comm)) return result;
  for (Pause pause; comm->finished != comm->issued;) pause();
  ++ending;
  if (has_defect("nccl_slow_end")) std::this_thread::sleep_for(std::chrono::seconds(2));
  comm->destroyed = true;
  return end(*comm), --ending, ncclSuccess;
}

// It sets the abort flag first, which ends the call of a thread that is inside.
ncclResult_t ncclCommRevoke(ncclComm_t comm, int /*revokeFlags*/) {
  *comm->aborted = true;
  const std::scoped_lock lock(comm->inside);
  require(!comm->ended, "a communicator was used after it was aborted or destroyed");
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  if (comm == nullptr) return ncclSuccess;
  const CallGuard guard(*comm);
  *comm->aborted = true;
  if (comm->pending) std::exchange(comm->pending, nullptr)();
  return end(*comm), ncclSuccess;
}

const char* ncclGetErrorString(ncclResult_t result) {
  static constexpr std::array kNames{"success",        "CUDA error",       "system error",
                                     "internal error", "invalid argument", "invalid usage",
                                     "remote error",   "in progress"};
  return static_cast<size_t>(result) < kNames.size() ? kNames[result] : "unknown result";
}

const char* ncclGetLastError(ncclComm_t /*comm*/) { return last_error; }

void nccl_double_last_config(int* max_ctas, int* split_share) {
  *max_ctas = last_max_ctas;
  *split_share = last_split_share;
}

int nccl_double_live_communicators() { return live; }
