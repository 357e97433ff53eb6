// One function for each launcher, which reads its variables.
#include "bootstrap/launcher_claims.hpp"

#include <sys/socket.h>
#include <sys/stat.h>

#include <initializer_list>

#include <climits>
#include <fmt/format.h>

#include "bootstrap/launcher.hpp"
#include "core/errors.hpp"
#include "core/text.hpp"
#include "core/token.hpp"
#include "os/ancestry.hpp"
#include "store/pmix_client.hpp"

namespace unisono::internal {
namespace {

using Names = std::initializer_list<const char*>;
using ClaimKind = LaunchClaim::Kind;

const char* first_set(Names names) {
  for (const char* name : names) {
    if (environment_variable(name)) return name;
  }
  return nullptr;
}

std::string value_of(const char* name) { return environment_variable(name).value_or(""); }

std::string join_values(Names names) {
  std::string text;
  for (const char* name : names) text += value_of(name) + '\n';
  return text;
}

// Fills in one launcher's claim. Where a call takes several names, the first that is set counts.
class ClaimReader {
 public:
  explicit ClaimReader(LaunchClaim& claim) : claim_(claim) {}

  // Whether any of `signs` is set. The launcher then has a claim, and a missing variable throws.
  bool begin(ClaimKind kind, const char* launcher, Names signs) {
    sign_ = first_set(signs);
    if (sign_ == nullptr) return false;
    claim_ = {kind, launcher, signs};
    return true;
  }

  const char* require(Names names) const {
    if (const char* name = first_set(names)) return name;
    reject("{} is set but {} is not. Set all the variables of {}, or none", sign_, *names.begin(),
           claim_.launcher);
  }

  std::string text(Names names) const { return value_of(require(names)); }

  int number(Names names, int least, int most) const {
    return parse_int(require(names), text(names), least, most);
  }

  // Reads whichever of the two is set before it throws, so that half a claim can still be compared.
  int place(Names rank, Names size) const {
    if (first_set(size) != nullptr) claim_.size = number(size, 1, kMaxRanks);
    claim_.rank = number(rank, 0, claim_.size.value_or(kMaxRanks) - 1);
    require(size);
    return claim_.size.value_or(0);
  }

  // Whether one of `names` is set to anything but `one_host`.
  bool differs(Names names, int one_host) const {
    return first_set(names) != nullptr && number(names, 1, INT_MAX) != one_host;
  }

  // MPI launchers do not tell a rank where rank 0 runs, so without PMIx they suffice for one host.
  void require_one_host(Names names, int one_host) const {
    claim_.spans_hosts = differs(names, one_host);
    if (!claim_.spans_hosts || claim_.has_pmix) return;
    reject(
        "{} says that this job spans hosts. Pass UNISONO_STORE=tcp://FIRST_HOST:PORT "
        "to all ranks, or use connect_mpi",
        first_set(names));
  }

  // For a launcher that does not give the size. Even its rank 0 may be one of several.
  [[noreturn]] void rank_only(const char* rank) const {
    claim_.rank = number({rank}, 0, kMaxRanks - 1);
    reject(
        "{} started this process, and does not say in its variables how many ranks there are. In "
        "each rank, set UNISONO_RANK=${}, UNISONO_SIZE and UNISONO_STORE, or use connect_mpi",
        claim_.launcher, rank);
  }

  LaunchClaim* operator->() const { return &claim_; }

 private:
  LaunchClaim& claim_;
  const char* sign_ = nullptr;
};

// A port for the store of `job`, below Linux's range of ephemeral ports.
uint16_t store_port(const std::string& job, int offset = 0) {
  const Token hash = digest(job);
  return static_cast<uint16_t>(20000 + (((hash[0] << 8) + hash[1] + offset) % 9000));
}

bool is_from_unisono_run(const char* rank, const char* size) {
  return value_of(kRunPlaceVariable) == value_of(rank) + '/' + value_of(size);
}

void read_unisono(ClaimReader claim) {
  const ClaimKind kind = is_from_unisono_run("UNISONO_RANK", "UNISONO_SIZE")
                             ? ClaimKind::unisono_run
                             : ClaimKind::user;
  if (!claim.begin(kind, "unisono run", {"UNISONO_RANK", "UNISONO_SIZE"})) return;
  claim->variables.push_back(kRunStoreVariable);
  if (claim.place({"UNISONO_RANK"}, {"UNISONO_SIZE"}) > 1) claim.require({"UNISONO_STORE"});
}

void read_torchrun(ClaimReader claim) {
  const bool is_torchrun = environment_variable("TORCHELASTIC_RUN_ID").has_value();
  if (!is_torchrun && is_from_unisono_run("RANK", "WORLD_SIZE")) return;
  if (!claim.begin(is_torchrun ? ClaimKind::other : ClaimKind::hand_set, "torchrun",
                   {"RANK", "WORLD_SIZE"})) {
    return;
  }
  claim->variables.push_back("TORCHELASTIC_RUN_ID");
  const int size = claim.place({"RANK"}, {"WORLD_SIZE"});
  // Each host's agent counts restarts separately, and may have its own name for the first host.
  claim->job = join_values({"MASTER_PORT", "TORCHELASTIC_RUN_ID"});
  claim->local_job = join_values({"MASTER_ADDR", "TORCHELASTIC_RESTART_COUNT"});
  if (size == 1) return;
  claim.require({"MASTER_PORT"});

  // A user who sets these variables by hand seldom sets LOCAL_WORLD_SIZE. MASTER_ADDR then shows
  // whether the job spans hosts.
  claim->spans_hosts =
      environment_variable("LOCAL_WORLD_SIZE")
          ? claim.differs({"LOCAL_WORLD_SIZE"}, size)
          : !is_loopback(environment_variable("MASTER_ADDR").value_or("localhost"));
  if (!claim->spans_hosts) return;
  // PyTorch's own store occupies MASTER_PORT, and the ports beside it often belong to other jobs.
  // As an offset, it keeps the stores of such jobs apart too.
  const int taken = claim.number({"MASTER_PORT"}, 1, UINT16_MAX);
  const std::string run = join_values({"TORCHELASTIC_RUN_ID"});
  uint16_t port = store_port(run, taken);
  if (port == taken) port = store_port(run, taken + 4500);
  claim->store_address = {claim.text({"MASTER_ADDR"}), port};
}

// Slurm's PMIx server does not count, because it cannot publish.
bool has_pmix_server() {
  return first_set({"PMIX_SERVER_URI2", "PMIX_SERVER_URI21", "PMIX_SERVER_URI3", "PMIX_SERVER_URI4",
                    "PMIX_SERVER_URI41"}) != nullptr &&
         !value_of("PMIX_NAMESPACE").starts_with("slurm.");
}

void read_open_mpi(ClaimReader claim) {
  if (!claim.begin(ClaimKind::other, "Open MPI", {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"}))
    return;
  const int size = claim.place({"OMPI_COMM_WORLD_RANK"}, {"OMPI_COMM_WORLD_SIZE"});
  claim->job = join_values({"PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"});
  claim->local_job = value_of("PMIX_SERVER_URI2");
  claim->has_pmix = has_pmix_server();
  claim.require_one_host({"OMPI_COMM_WORLD_LOCAL_SIZE"}, size);
  if (size > 1) claim.require({"PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"});
}

void read_jsrun(ClaimReader claim) {
  if (!claim.begin(ClaimKind::other, "jsrun", {"JSM_NAMESPACE_RANK"})) return;
  claim->variables.push_back("JSM_NAMESPACE_SIZE");
  const int size = claim.place({"JSM_NAMESPACE_RANK"}, {"JSM_NAMESPACE_SIZE"});
  claim->job = join_values({"LSB_JOBID", "PMIX_NAMESPACE"});
  claim.require_one_host({"JSM_NAMESPACE_LOCAL_SIZE"}, size);
  if (size > 1) claim.require({"PMIX_NAMESPACE"});
}

void read_flux(ClaimReader claim) {
  if (!claim.begin(ClaimKind::other, "Flux", {"FLUX_TASK_RANK"})) return;
  claim->variables.insert(claim->variables.end(), {"FLUX_JOB_SIZE", "FLUX_JOB_ID"});
  claim.place({"FLUX_TASK_RANK"}, {"FLUX_JOB_SIZE"});
  claim->job = claim.text({"FLUX_JOB_ID"});
  claim->local_job = value_of("FLUX_URI");  // job ids are unique only within a Flux instance
  claim.require_one_host({"FLUX_JOB_NNODES"}, 1);
}

void read_mvapich(ClaimReader claim) {
  if (!claim.begin(ClaimKind::other, "MVAPICH", {"MV2_COMM_WORLD_RANK"})) return;
  claim->variables.push_back("MV2_COMM_WORLD_SIZE");
  const int size = claim.place({"MV2_COMM_WORLD_RANK"}, {"MV2_COMM_WORLD_SIZE"});
  claim->job = value_of("MPIRUN_ID");
  claim.require_one_host({"MV2_COMM_WORLD_LOCAL_SIZE"}, size);
  if (size > 1) claim.require({"MPIRUN_ID"});
}

// Hydra, MPICH's launcher, gives no job id. The ranks of one host all hold a socket to the same
// proxy process, so that process identifies the job.
std::string identify_hydra(int socket) {
  ucred proxy{};
  socklen_t length = sizeof(proxy);
  if (getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &proxy, &length) != 0) {
    reject(
        "PMI_FD={} is not open. Connect before MPI_Finalize, in the process that mpiexec started",
        socket);
  }
  struct stat pids{};
  stat("/proc/self/ns/pid", &pids);
  return fmt::format("{} in {}", proxy.pid, pids.st_ino);
}

void read_mpich(ClaimReader claim) {
  // Slurm also sets the PMI variables when it serves PMI, and its own variables then say more.
  if (!environment_variable("MPI_LOCALNRANKS") &&
      join_values({"PMI_RANK", "PMI_SIZE"}) ==
          join_values({"SLURM_PROCID", "SLURM_STEP_NUM_TASKS"})) {
    return;
  }
  if (!claim.begin(ClaimKind::other, "MPICH", {"PMI_RANK", "PMI_SIZE"})) return;
  const int size = claim.place({"PMI_RANK"}, {"PMI_SIZE"});
  claim->job = value_of("PALS_APID");
  claim.require_one_host({"MPI_LOCALNRANKS", "PALS_LOCAL_SIZE"}, size);
  if (size == 1) return;
  const std::string_view source = claim.require({"PMI_FD", "PMI_JOBID", "PMI_PORT", "PALS_APID"});
  claim->local_job = source == "PMI_FD" ? identify_hydra(claim.number({"PMI_FD"}, 0, INT_MAX))
                                        : join_values({"PMI_JOBID", "PMI_PORT"});
}

// The first host of a Slurm node list: "gpu07" for "gpu[07-12,15],login".
std::string first_node(std::string_view list) {
  std::string name;
  for (size_t at = 0; at < list.size() && list[at] != ','; ++at) {
    if (list[at] != '[') {
      name += list[at];
      continue;
    }
    name += list.substr(at + 1, list.find_first_of("-,]", at) - at - 1);
    at = std::min(list.find(']', at), list.size());
  }
  return name;
}

// A batch script, an interactive shell and an adopted ssh session have a task's variables, but are
// not tasks of a job step.
bool is_outside_slurm_step() {
  // Their step ids are the highest of 32 bits, which some releases print as negative numbers.
  constexpr uint32_t kLastStep = 0xfffffff0;
  const char* step = first_set({"SLURM_STEP_ID", "SLURM_STEPID"});
  if (step != nullptr &&
      static_cast<uint32_t>(std::strtoll(value_of(step).c_str(), nullptr, 10)) > kLastStep) {
    return true;
  }
  if (value_of("SLURM_PROCID") != "0") return false;
  if (step == nullptr && !environment_variable("SLURM_STEP_NUM_TASKS")) return true;
  // Older releases give a batch script no step id, so it keeps that of a step that submitted it.
  // Only the title of Slurm's daemon, "slurmstepd: [17.batch]", shows what it is.
  for (const Ancestor& ancestor : read_ancestry()) {
    if (ancestor.title.starts_with("slurmstepd: [")) return ancestor.title.ends_with(".batch]");
  }
  return false;
}

void read_slurm(ClaimReader claim) {
  const Names signs{"SLURM_PROCID", "SLURM_STEP_NUM_TASKS"};
  if (is_outside_slurm_step() || !claim.begin(ClaimKind::slurm, "Slurm", signs)) return;
  claim->variables.insert(claim->variables.end(), {"SLURM_JOB_ID", "SLURM_STEP_ID"});
  claim.place({"SLURM_PROCID"}, {"SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"});
  claim->job = claim.text({"SLURM_JOB_ID", "SLURM_JOBID"}) + '.' +
               claim.text({"SLURM_STEP_ID", "SLURM_STEPID"});
  claim->spans_hosts = claim.differs({"SLURM_STEP_NUM_NODES"}, 1);
  if (!claim->spans_hosts) return;

  const std::string node = first_node(claim.text({"SLURM_STEP_NODELIST"}));
  claim->store_address = {node, store_port(claim->job)};
  // The node list is sorted, so the first node may not have task 0. That happens in heterogeneous
  // steps, which no variable always reveals, and under --distribution=arbitrary.
  if (const std::optional<std::string> own = environment_variable("SLURMD_NODENAME"))
    claim->serves_store = own == node && value_of("SLURM_LOCALID") == "0";
}

void read_pals(ClaimReader claim) {
  if (claim.begin(ClaimKind::sizeless, "Cray PALS", {"PALS_RANKID"}))
    claim.rank_only("PALS_RANKID");
}

void read_pmi_port(ClaimReader claim) {
  if (!environment_variable("PMI_PORT")) return;
  if (claim.begin(ClaimKind::sizeless, "MPICH with -pmi-port", {"PMI_ID"}))
    claim.rank_only("PMI_ID");
}

void read_pmix(ClaimReader claim) {
  // Without a launcher, Open MPI's MPI_Init starts a PMIx server for this process alone.
  if (value_of("OMPI_MCA_ess") == "singleton" ||
      value_of("PMIX_NAMESPACE").starts_with("singleton"))
    return;
  if (!claim.begin(ClaimKind::sizeless, "A PMIx launcher such as prterun", {"PMIX_RANK"})) return;
  claim->variables.push_back("PMIX_NAMESPACE");
  claim->job = value_of("PMIX_NAMESPACE");
  claim->local_job = value_of("PMIX_SERVER_URI2");
  claim->has_pmix = has_pmix_server();
  claim.rank_only("PMIX_RANK");
}

}  // namespace

std::vector<LaunchClaim> read_launch_claims() {
  std::vector<LaunchClaim> claims;
  for (const auto read :
       {read_unisono, read_torchrun, read_open_mpi, read_jsrun, read_flux, read_mvapich, read_mpich,
        read_slurm, read_pals, read_pmi_port, read_pmix}) {
    LaunchClaim claim{ClaimKind::other, ""};
    // The error waits until the claim is chosen: an outer launcher's variables need not be usable.
    claim.problem = caught([&] { read(ClaimReader(claim)); });
    if (!claim.launcher.empty()) claims.push_back(std::move(claim));
  }
  return claims;
}

void ask_for_size(LaunchClaim& claim, const Options& options) {
  SupervisedWait wait(claim.rank.value_or(0), options.timeout, options);
  const PmixJob job = ask_pmix_for_job(wait);
  claim.kind = ClaimKind::other;
  claim.size = job.size;
  claim.spans_hosts = job.ranks_on_this_host != job.size;
  claim.problem.reset();
}

}  // namespace unisono::internal
