// Recognises the variables of `unisono run`, torchrun, Open MPI, MPICH and Slurm.
#include "bootstrap/launcher.hpp"

#include <sys/socket.h>
#include <sys/stat.h>

#include <initializer_list>

#include <climits>
#include <fmt/format.h>

#include <unisono/error.hpp>

#include "core/errors.hpp"
#include "core/text.hpp"
#include "core/token.hpp"
#include "net/address.hpp"

namespace unisono::internal {
namespace {

using Names = std::initializer_list<const char*>;

const char* first_set(Names names) {
  for (const char* name : names) {
    if (environment_variable(name)) return name;
  }
  return nullptr;
}

// Reads one launcher's variables. The launcher counts as present once any of `signs` is set, and a
// missing variable is then an error.
class Variables {
 public:
  Variables(const char* launcher, Names signs) : launcher_(launcher), sign_(first_set(signs)) {}

  explicit operator bool() const { return sign_ != nullptr; }

  // Returns the first of `names` that is set, and throws if none is.
  const char* require(Names names) const {
    if (const char* name = first_set(names)) return name;
    throw Error(Code::invalid_argument,
                fmt::format("{} is set but {} is not. Set all the variables of {}, or none", sign_,
                            *names.begin(), launcher_));
  }

  std::string text(Names names) const { return environment_variable(require(names)).value_or(""); }

  int number(Names names, int least, int most) const {
    return parse_int(require(names), text(names), least, most);
  }

  Launch place(Names rank, Names size) const {
    const int ranks = number(size, 1, kMaxRanks);
    return {launcher_, number(rank, 0, ranks - 1), ranks};
  }

  // Whether `name` is set to anything but `one_host`.
  bool spans_hosts(const char* name, int one_host) const {
    return environment_variable(name) && number({name}, 1, INT_MAX) != one_host;
  }

 private:
  const char* launcher_;
  const char* sign_;
};

std::string join(Names names) {
  std::string text;
  for (const char* name : names) text += environment_variable(name).value_or("") + '\n';
  return text;
}

void use_store(Launch& launch) {
  const Variables variables("a store", {"UNISONO_STORE"});
  launch.store = variables.text({"UNISONO_STORE"});
  if (launch.store.starts_with("tcp://")) launch.token = variables.text({"UNISONO_TOKEN"});
}

// Points `launch` at a TCP store, which rank 0 serves while the group connects.
void serve_store_at(Launch& launch, const std::string& host, int port) {
  launch.store = "tcp://" + Address{host, static_cast<uint16_t>(port)}.to_string();
  launch.token = to_hex(digest(launch.job + environment_variable("UNISONO_TOKEN").value_or("")));
}

// MPI launchers do not tell a rank where rank 0 runs, so a job on several hosts needs
// UNISONO_STORE.
void require_store(const Variables& variables, const char* local_size, int size) {
  if (!variables.spans_hosts(local_size, size) || environment_variable("UNISONO_STORE")) return;
  reject(
      "{} says that this job spans hosts. Pass UNISONO_STORE=tcp://FIRST_HOST:PORT and "
      "UNISONO_TOKEN to all ranks, or use connect_mpi",
      local_size);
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

std::optional<Launch> from_unisono() {
  const Variables variables("unisono run", {"UNISONO_RANK", "UNISONO_SIZE"});
  if (!variables) return std::nullopt;
  Launch launch = variables.place({"UNISONO_RANK"}, {"UNISONO_SIZE"});
  if (launch.size > 1) variables.require({"UNISONO_STORE"});
  return launch;
}

std::optional<Launch> from_torchrun() {
  const Variables variables("torchrun", {"RANK", "WORLD_SIZE"});
  if (!variables) return std::nullopt;
  Launch launch = variables.place({"RANK"}, {"WORLD_SIZE"});

  if (launch.size > 1) variables.require({"MASTER_PORT"});
  launch.job =
      join({"MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT"});
  // A user who sets these variables by hand seldom sets LOCAL_WORLD_SIZE. MASTER_ADDR then shows
  // whether the job spans hosts.
  const bool spans =
      environment_variable("LOCAL_WORLD_SIZE")
          ? variables.spans_hosts("LOCAL_WORLD_SIZE", launch.size)
          : launch.size > 1 &&
                !is_loopback(environment_variable("MASTER_ADDR").value_or("localhost"));
  if (spans) {
    // PyTorch's own store occupies MASTER_PORT, so Unisono takes the next port. Each host's agent
    // counts restarts separately, so the restart count cannot be part of the job's identity.
    launch.job = join({"MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID"});
    serve_store_at(launch, variables.text({"MASTER_ADDR"}),
                   variables.number({"MASTER_PORT"}, 1, UINT16_MAX - 1) + 1);
  }
  return launch;
}

std::optional<Launch> from_open_mpi() {
  const Variables variables("Open MPI", {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"});
  if (!variables) return std::nullopt;
  Launch launch = variables.place({"OMPI_COMM_WORLD_RANK"}, {"OMPI_COMM_WORLD_SIZE"});
  require_store(variables, "OMPI_COMM_WORLD_LOCAL_SIZE", launch.size);
  if (launch.size > 1) variables.require({"PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"});
  launch.job = join({"PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "PMIX_SERVER_URI2"});
  return launch;
}

// Hydra, MPICH's launcher, gives no job id. The ranks of one host all hold a socket to the same
// proxy process, so that process identifies the job.
std::string identify_hydra(int socket) {
  ucred proxy{};
  socklen_t length = sizeof(proxy);
  if (getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &proxy, &length) != 0) {
    throw Error(Code::invalid_argument,
                fmt::format("PMI_FD={} is not open. Connect before MPI_Finalize, in the process "
                            "that mpiexec started",
                            socket));
  }
  struct stat pids{};
  stat("/proc/self/ns/pid", &pids);
  return fmt::format("{} in {}", proxy.pid, pids.st_ino);
}

std::optional<Launch> from_mpich() {
  // Slurm also sets the PMI variables when it serves PMI, and its own variables then say more.
  if (environment_variable("SLURM_STEP_NUM_NODES") && !environment_variable("MPI_LOCALNRANKS"))
    return std::nullopt;
  const Variables variables("MPICH", {"PMI_RANK", "PMI_SIZE"});
  if (!variables) return std::nullopt;
  Launch launch = variables.place({"PMI_RANK"}, {"PMI_SIZE"});
  require_store(variables, "MPI_LOCALNRANKS", launch.size);
  if (launch.size == 1) return launch;
  const bool has_socket =
      std::string_view(variables.require({"PMI_FD", "PMI_JOBID", "PMI_PORT"})) == "PMI_FD";
  launch.job = has_socket ? identify_hydra(variables.number({"PMI_FD"}, 0, INT_MAX))
                          : join({"PMI_JOBID", "PMI_PORT"});
  return launch;
}

std::optional<Launch> from_slurm() {
  const Variables variables("Slurm", {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS"});
  if (!variables) return std::nullopt;
  // A batch script or an interactive shell has a task's variables, but is not a task of a job step.
  constexpr std::string_view kInteractiveStep = "4294967290";
  const char* step = first_set({"SLURM_STEP_ID", "SLURM_STEPID", "SLURM_STEP_NUM_TASKS"});
  if ((step == nullptr || variables.text({step}) == kInteractiveStep) &&
      variables.text({"SLURM_PROCID"}) == "0") {
    return std::nullopt;
  }
  Launch launch = variables.place({"SLURM_PROCID"}, {"SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"});

  launch.job = variables.text({"SLURM_JOB_ID", "SLURM_JOBID"}) + '.' +
               variables.text({"SLURM_STEP_ID", "SLURM_STEPID"});
  if (variables.spans_hosts("SLURM_STEP_NUM_NODES", 1)) {
    // The port is derived from the job, and lies below Linux's range of ephemeral ports.
    const Token hash = digest(launch.job);
    serve_store_at(launch, first_node(variables.text({"SLURM_STEP_NODELIST"})),
                   20000 + (((hash[0] << 8) + hash[1]) % 9000));
  }
  return launch;
}

}  // namespace

std::optional<Launch> detect_launch() {
  // Launchers can be nested, as when Slurm starts torchrun. The inner one must be tried first.
  for (const auto detect : {from_unisono, from_torchrun, from_open_mpi, from_mpich, from_slurm}) {
    std::optional<Launch> launch = detect();
    if (launch && environment_variable("UNISONO_STORE")) use_store(*launch);
    if (launch) return launch;
  }
  if (const Variables alone("unisono run", {"UNISONO_STORE"}); alone)
    alone.require({"UNISONO_SIZE"});
  return std::nullopt;
}

}  // namespace unisono::internal
