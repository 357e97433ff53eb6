// The public connect() and in_process() functions.
#include <unisono/connect.hpp>

#include "api/creation.hpp"
#include "api/options.hpp"
#include "bootstrap/clique_id.hpp"
#include "bootstrap/launcher.hpp"
#include "core/errors.hpp"
#include "core/text.hpp"
#include "net/interface.hpp"
#include "os/shared_by_id.hpp"
#include "store/pmix_store.hpp"

namespace unisono {
namespace {

using namespace internal;

// A rank whose backend is unavailable still joins the set-up, with the host backend, so that the
// other ranks get its error instead of a time-out.
const Registration& backend_to_connect(const Options& options) {
  try {
    return backend_named(options.backend);
  } catch (const Error&) {
    return backend_named("");
  }
}

// The store at a Launch's URL. For a TCP store, one rank also runs the server for as long as set-up
// needs it, unless the port is already taken.
struct NamedStore {
  explicit NamedStore(const Launch& launch) {
    const std::string_view url = launch.store;
    if (url.starts_with("file://")) {
      client = prefixed_store(file_store(url.substr(7)), launch.prefix);
      return;
    }
    if (!url.starts_with("tcp://"))
      reject("UNISONO_STORE: '{}' is neither file:///dir nor tcp://host:port", url);
    const std::string_view address = url.substr(6, url.find_last_not_of('/') - 5);
    client = prefixed_store(tcp_store(address, launch.token), launch.prefix);
    if (!launch.serves_store.value_or(launch.rank == 0) || launch.size == 1) return;
    // The others may know this host by another name, or by an address that NAT translates.
    Address own = Address::parse(address);
    if (is_loopback(own.host) ? launch.spans_hosts : !Offer::is_named()) own.host = kEveryAddress;
    server_error = caught([&] { server.emplace(own.to_string(), launch.token); });
  }

  std::shared_ptr<Store> client;
  std::optional<TcpStoreServer> server;
  std::optional<Error> server_error;
};

Communicator connect_through_url(const Launch& launch, const Options& options) {
  // Concurrent set-ups share one store object, which makes them queue behind each other (see
  // SetUpTurn).
  const auto store =
      shared_by_id<NamedStore>(digest(launch.store + '\n' + launch.token + '\n' + launch.prefix),
                               [&] { return std::make_shared<NamedStore>(launch); });
  try {
    return connect({store, store->client.get()}, launch.rank, launch.size, options);
  } catch (const Error& error) {
    if (!store->server_error || error.code() != Code::timeout || !error.ranks().empty()) throw;
    throw Error(Code::timeout, fmt::format("{} (rank {} {})", error.what(), launch.rank,
                                           store->server_error->what()));
  }
}

}  // namespace

std::shared_ptr<Store> internal::open_job_store() {
  std::optional<Launch> launch = detect_launch();
  if (!launch || launch->store.empty() || launch->serves_store.has_value()) {
    throw Error(Code::unsupported,
                "this job has no store that lasts. Pass one, or start it with unisono run");
  }
  launch->serves_store = false;
  return NamedStore(*launch).client;
}

Communicator abi3::connect(const Options& options) {
  Options resolved;
  resolve_options(options, resolved);  // an error in them is reported to all ranks, later
  const std::optional<Launch> launch = detect_launch(resolved);
  if (!launch) return connect(id_of(JoinToken::create()), 0, 1, options);
  if (launch->uses_pmix) {
    // One store object for concurrent set-ups, as in connect_through_url().
    const auto open = [&] { return prefixed_store(pmix_store(launch->rank), launch->prefix); };
    Communicator comm = connect(shared_by_id<Store>(digest("pmix\n" + launch->prefix), open),
                                launch->rank, launch->size, options);
    // PMIx 5 drops a client that disconnects from any fence that is under way. So no rank may go on
    // to MPI_Init until all have disconnected.
    comm.barrier();
    return comm;
  }
  if (!launch->store.empty()) {
    Communicator comm = connect_through_url(*launch, options);
    // Rank 0 must not begin its next set-up on a server that another rank is about to close.
    if (launch->serves_store.has_value()) comm.barrier();
    return comm;
  }
  const CliqueId id = derive_id(launch->job, "");
  return connect(id, launch->rank, launch->size, options);
}

Communicator abi3::connect(std::shared_ptr<Store> store, int rank, int size,
                           const Options& options) {
  if (!store) reject("connect: the store is null");
  check_rank_and_size(rank, size);
  return create_rank(backend_to_connect(options), rank, size,
                     rendezvous_by_store(std::move(store), size), options, creation_of(options));
}

Communicator abi3::connect(const CliqueId& id, int rank, int size, const Options& options) {
  check_rank_and_size(rank, size);
  token_in(id);  // rejects a malformed id, even in a group of one
  const auto find_id = [id](const Options&) { return id; };
  return create_rank(backend_to_connect(options), rank, size,
                     rendezvous_by_id(id.to_string(), find_id, size, nullptr), options,
                     creation_of(options));
}

std::vector<Communicator> abi3::in_process(int size, const Options& options) {
  check_rank_and_size(0, size);
  std::vector<DeviceRank> ranks(size);
  for (int rank = 0; rank < size; ++rank) ranks[rank] = {.device = rank, .rank = rank};
  return create_ranks(backend_named(options.backend), size, ranks, {}, options,
                      creation_of(options));
}

}  // namespace unisono
