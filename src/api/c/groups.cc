// The C interface: options, and creating, inspecting and destroying communicators.
#include <bit>

#include "api/access.hpp"
#include "api/c/handles.hpp"
#include "core/deadline.hpp"

using namespace unisono;
using namespace unisono::internal;

namespace {

Options options_of(const unisono_options* options) {
  return options != nullptr ? options->value : Options();
}

Options& edit(unisono_options* options) { return required(options, "options")->value; }

}  // namespace

unisono_status unisono_options_create(unisono_options** options) {
  return create(options, "options", [] { return Options(); });
}

void unisono_options_destroy(unisono_options* options) { delete options; }

unisono_status unisono_options_set_timeout(unisono_options* options, int64_t millis) {
  return guarded([&] { edit(options).timeout = Millis(millis); });
}

unisono_status unisono_options_set_warn_after(unisono_options* options, int64_t millis) {
  return guarded([&] { edit(options).warn_after = Millis(millis); });
}

unisono_status unisono_options_set_algorithm(unisono_options* options,
                                             unisono_algorithm algorithm) {
  return guarded([&] { edit(options).algorithm = static_cast<Algorithm>(algorithm); });
}

unisono_status unisono_options_set_backend(unisono_options* options, const char* name) {
  return guarded([&] { edit(options).backend = required(name, "name"); });
}

unisono_status unisono_options_set_device(unisono_options* options, int device) {
  return guarded([&] { edit(options).device = device; });
}

unisono_status unisono_options_set_reproducible(unisono_options* options, int wanted) {
  return guarded([&] { edit(options).reproducible = wanted != 0; });
}

unisono_status unisono_options_set_vendor_above(unisono_options* options, size_t bytes) {
  return guarded([&] { edit(options).vendor_above = bytes; });
}

unisono_status unisono_options_set_multimem(unisono_options* options, int wanted) {
  return guarded([&] { edit(options).multimem = wanted != 0; });
}

unisono_status unisono_options_set_blocking_communicators(unisono_options* options, int wanted) {
  return guarded([&] { edit(options).blocking_communicators = wanted != 0; });
}

unisono_status unisono_options_set_name(unisono_options* options, const char* name) {
  return guarded([&] { edit(options).name = required(name, "name"); });
}

unisono_status unisono_options_set_job_ranks(unisono_options* options, const int* ranks,
                                             size_t count) {
  return guarded([&] {
    if (count != 0) required(ranks, "ranks");
    edit(options).job_ranks.assign(ranks, ranks + count);
  });
}

unisono_status unisono_options_set_interrupted(unisono_options* options, int (*interrupted)(void*),
                                               void* user) {
  return guarded([&] {
    edit(options).interrupted = [=] { return interrupted != nullptr && interrupted(user) != 0; };
  });
}

unisono_status unisono_clique_id_create(unisono_clique_id* id) {
  return guarded(
      [&] { *required(id, "id") = std::bit_cast<unisono_clique_id>(CliqueId::create()); });
}

unisono_status unisono_clique_id_create_across_hosts(unisono_clique_id* id) {
  return guarded([&] {
    *required(id, "id") = std::bit_cast<unisono_clique_id>(CliqueId::create_across_hosts());
  });
}

unisono_status unisono_connect(const unisono_options* options, unisono_comm** comm) {
  return create(comm, "comm", [&] { return connect(options_of(options)); });
}

unisono_status unisono_connect_store(const unisono_store* store, int rank, int size,
                                     const unisono_options* options, unisono_comm** comm) {
  return create(comm, "comm", [&] {
    return connect(required(store, "store")->value, rank, size, options_of(options));
  });
}

unisono_status unisono_connect_id(const unisono_clique_id* id, int rank, int size,
                                  const unisono_options* options, unisono_comm** comm) {
  return create(comm, "comm", [&] {
    return connect(std::bit_cast<CliqueId>(*required(id, "id")), rank, size, options_of(options));
  });
}

unisono_status unisono_in_process(int size, const unisono_options* options, unisono_comm** comms) {
  return guarded([&] {
    required(comms, "comms");
    std::vector<std::unique_ptr<unisono_comm>> handles;
    for (Communicator& comm : in_process(size, options_of(options))) {
      handles.push_back(std::make_unique<unisono_comm>(std::move(comm)));
    }
    for (auto& handle : handles) *comms++ = handle.release();
  });
}

unisono_status unisono_split(unisono_comm* comm, int color, int key, const unisono_options* options,
                             unisono_comm** part) {
  return guarded([&] {
    Communicator& parent = comm_of(comm);
    if (part == nullptr)
      return Access::engine(parent).refuse(Collective::split, "the argument 'part' is NULL").wait();
    Communicator made =
        options != nullptr ? parent.split(color, key, options->value) : parent.split(color, key);
    *part = made ? new unisono_comm{std::move(made)} : nullptr;
  });
}

unisono_status unisono_shrink(unisono_comm* comm, const unisono_options* options,
                              unisono_comm** survivors) {
  return create(survivors, "survivors", [&] {
    return options != nullptr ? comm_of(comm).shrink(options->value) : comm_of(comm).shrink();
  });
}

unisono_status unisono_shrink_without(unisono_comm* comm, const int* gone, size_t count,
                                      const unisono_options* options, unisono_comm** survivors) {
  return create(survivors, "survivors", [&] {
    if (count != 0) required(gone, "gone");
    const std::vector<int> ranks(gone, gone + count);
    return options != nullptr ? comm_of(comm).shrink_without(ranks, options->value)
                              : comm_of(comm).shrink_without(ranks);
  });
}

unisono_status unisono_grow(unisono_comm* comm, int at_least, const unisono_store* store,
                            unisono_comm** grown) {
  return guarded([&] {
    Communicator& parent = comm_of(comm);
    if (grown == nullptr)
      return Access::engine(parent).refuse(Collective::grow, "the argument 'grown' is NULL").wait();
    Communicator made = parent.grow(at_least, store != nullptr ? store->value : nullptr);
    *grown = made ? new unisono_comm{std::move(made)} : nullptr;
  });
}

unisono_status unisono_join(const unisono_store* store, const unisono_options* options,
                            unisono_comm** comm) {
  return create(comm, "comm", [&] {
    return store != nullptr ? join(store->value, options_of(options)) : join(options_of(options));
  });
}

const int* unisono_parent_ranks(const unisono_comm* comm) {
  std::span<const int> ranks;
  guarded([&] { ranks = comm_of(comm).parent_ranks(); });
  return ranks.empty() ? nullptr : ranks.data();
}

void unisono_comm_destroy(unisono_comm* comm) { delete comm; }

int unisono_rank(const unisono_comm* comm) {
  int rank = -1;
  guarded([&] { rank = comm_of(comm).rank(); });
  return rank;
}

int unisono_job_rank(const unisono_comm* comm) {
  int rank = -1;
  guarded([&] { rank = comm_of(comm).job_rank(); });
  return rank;
}

const char* unisono_comm_name(const unisono_comm* comm) {
  const char* name = nullptr;
  guarded([&] { name = comm_of(comm).name().c_str(); });
  return name;
}

int unisono_size(const unisono_comm* comm) {
  int size = -1;
  guarded([&] { size = comm_of(comm).size(); });
  return size;
}

unisono_status unisono_abort(unisono_comm* comm) {
  return guarded([&] { comm_of(comm).abort(); });
}

unisono_status unisono_health(const unisono_comm* comm) {
  return guarded([&] {
    if (const auto error = comm_of(comm).health().error) throw Error(*error);
  });
}

unisono_status unisono_last_algorithm(const unisono_comm* comm, unisono_algorithm* algorithm) {
  return guarded([&] {
    *required(algorithm, "algorithm") =
        static_cast<unisono_algorithm>(comm_of(comm).last_algorithm());
  });
}

unisono_status unisono_get_statistic(const unisono_comm* comm, unisono_statistic which,
                                     uint64_t* value) {
  return guarded([&] {
    const Statistics all = comm_of(comm).statistics();
    const std::array values{all.calls,
                            all.transfers,
                            all.bytes,
                            all.last_arrivals,
                            static_cast<uint64_t>(all.waited.count()),
                            static_cast<uint64_t>(all.elapsed.count())};
    if (which < 0 || which >= std::ssize(values)) reject("the statistic {} is unknown", which);
    *required(value, "value") = values.at(which);
  });
}
