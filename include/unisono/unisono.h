/* The C interface. Each function does what the C++ method of the same name does, and is as
 * thread-safe. Handles are opaque and values are fixed, so it stays binary-compatible.
 *
 * A function that can fail returns a status, and leaves the details for unisono_last_error(). It
 * writes its results only on success. Every `_destroy` accepts NULL. */
#ifndef UNISONO_UNISONO_H
#define UNISONO_UNISONO_H

/* NOLINTBEGIN(modernize-*): this is C */
#include <stddef.h>
#include <stdint.h>

#include <unisono/export.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef int32_t unisono_status;
enum {
  UNISONO_OK = 0,
  UNISONO_INVALID_ARGUMENT = 1,
  UNISONO_UNSUPPORTED = 2,
  UNISONO_MISMATCH = 3,
  UNISONO_TIMEOUT = 4,
  UNISONO_PEER_LOST = 5,
  UNISONO_ABORTED = 6,
  UNISONO_OUT_OF_MEMORY = 7,
  UNISONO_SYSTEM = 8
};

typedef int32_t unisono_dtype;
enum {
  UNISONO_BOOLEAN = 0,
  UNISONO_I8 = 1,
  UNISONO_U8 = 2,
  UNISONO_I16 = 3,
  UNISONO_U16 = 4,
  UNISONO_I32 = 5,
  UNISONO_U32 = 6,
  UNISONO_I64 = 7,
  UNISONO_U64 = 8,
  UNISONO_F8E4M3FN = 9,
  UNISONO_F8E5M2 = 10,
  UNISONO_F16 = 11,
  UNISONO_BF16 = 12,
  UNISONO_F32 = 13,
  UNISONO_F64 = 14,
  UNISONO_C64 = 15,
  UNISONO_C128 = 16
};

typedef int32_t unisono_op;
enum {
  UNISONO_SUM = 0,
  UNISONO_PROD = 1,
  UNISONO_MIN = 2,
  UNISONO_MAX = 3,
  UNISONO_AVG = 4,
  UNISONO_BIT_AND = 5,
  UNISONO_BIT_OR = 6,
  UNISONO_BIT_XOR = 7
};

typedef int32_t unisono_algorithm;
enum {
  UNISONO_AUTOMATIC = 0,
  UNISONO_INLINED = 1,
  UNISONO_ONE_SHOT = 2,
  UNISONO_TWO_SHOT = 3,
  UNISONO_DIRECT = 4,
  UNISONO_VENDOR = 5,
  UNISONO_MULTIMEM = 6,
  UNISONO_INLINED_TWO_SHOT = 7
};

typedef int32_t unisono_signal_op;
enum { UNISONO_SIGNAL_SET = 0, UNISONO_SIGNAL_ADD = 1 };

typedef int32_t unisono_compare;
enum {
  UNISONO_EQ = 0,
  UNISONO_NE = 1,
  UNISONO_GT = 2,
  UNISONO_GE = 3,
  UNISONO_LT = 4,
  UNISONO_LE = 5
};

enum { UNISONO_ANY_SOURCE = -1, UNISONO_NO_SOURCE = -1, UNISONO_NO_COLOR = -1 };

typedef struct unisono_comm unisono_comm;
typedef struct unisono_options unisono_options;
typedef struct unisono_executor unisono_executor;
typedef struct unisono_future unisono_future;
typedef struct unisono_store unisono_store;
typedef struct unisono_store_server unisono_store_server;
typedef struct unisono_value unisono_value;
typedef struct unisono_array unisono_array;

UNISONO_API const char* unisono_version(void);
UNISONO_API size_t unisono_size_of(unisono_dtype dtype);

/* ---- Errors. */

UNISONO_API const char* unisono_status_name(unisono_status status);

/* The message of this thread's latest error, valid until the thread's next error. A message longer
 * than 2,047 bytes is truncated. */
UNISONO_API const char* unisono_last_error(void);

/* The ranks at fault in this thread's latest error, valid until the thread's next error. Only the
 * first 1,024 ranks are kept. Unless `count` is NULL, `*count` becomes the number kept. */
UNISONO_API const int* unisono_last_error_ranks(size_t* count);

/* ---- Options. NULL stands for the defaults. Values are checked where the options are used. */

UNISONO_API unisono_status unisono_options_create(unisono_options** options);
UNISONO_API void unisono_options_destroy(unisono_options* options);
UNISONO_API unisono_status unisono_options_set_timeout(unisono_options* options, int64_t millis);
UNISONO_API unisono_status unisono_options_set_warn_after(unisono_options* options, int64_t millis);
UNISONO_API unisono_status unisono_options_set_algorithm(unisono_options* options,
                                                         unisono_algorithm algorithm);
UNISONO_API unisono_status unisono_options_set_backend(unisono_options* options, const char* name);
UNISONO_API unisono_status unisono_options_set_device(unisono_options* options, int device);
UNISONO_API unisono_status unisono_options_set_reproducible(unisono_options* options, int wanted);
UNISONO_API unisono_status unisono_options_set_multimem(unisono_options* options, int wanted);
UNISONO_API unisono_status unisono_options_set_vendor_above(unisono_options* options, size_t bytes);
UNISONO_API unisono_status unisono_options_set_blocking_communicators(unisono_options* options,
                                                                      int wanted);
UNISONO_API unisono_status unisono_options_set_name(unisono_options* options, const char* name);
UNISONO_API unisono_status unisono_options_set_job_ranks(unisono_options* options, const int* ranks,
                                                         size_t count);
UNISONO_API unisono_status unisono_options_set_interrupted(unisono_options* options,
                                                           int (*interrupted)(void* user),
                                                           void* user);

/* ---- Reductions of your own, with the contract of the C++ class Reduction. `combine` returns 0,
 * or else fails the communicator. `user` must live until the calls that use the op have ended. */

typedef int (*unisono_combine_fn)(void* user, const void* left, const void* right, void* out,
                                  size_t count);
UNISONO_API unisono_status unisono_op_create(const char* name, size_t element_bytes,
                                             unisono_combine_fn combine, void* user,
                                             unisono_op* op);
/* Does nothing to a built-in op. */
UNISONO_API void unisono_op_destroy(unisono_op op);

/* ---- Stores. */

/* The callbacks of a store of your own, with the contract of the C++ class Store. Return
 * UNISONO_TIMEOUT if your service cannot be reached in time. If `get` finds a value, it passes the
 * value to unisono_value_assign(). If it finds none, it just returns UNISONO_OK. */
typedef unisono_status (*unisono_store_set_fn)(void* user, const char* key, size_t key_bytes,
                                               const char* value, size_t value_bytes,
                                               int64_t timeout_millis);
typedef unisono_status (*unisono_store_get_fn)(void* user, const char* key, size_t key_bytes,
                                               unisono_value* value, int64_t timeout_millis);
UNISONO_API unisono_status unisono_value_assign(unisono_value* value, const char* data,
                                                size_t bytes);
UNISONO_API unisono_status unisono_custom_store(unisono_store_set_fn set, unisono_store_get_fn get,
                                                void* user, unisono_store** store);

UNISONO_API unisono_status unisono_memory_store(unisono_store** store);
UNISONO_API unisono_status unisono_file_store(const char* directory, unisono_store** store);
UNISONO_API unisono_status unisono_tcp_store(const char* address, const char* token,
                                             unisono_store** store);
UNISONO_API unisono_status unisono_prefixed_store(const unisono_store* inner, const char* prefix,
                                                  unisono_store** store);
UNISONO_API void unisono_store_destroy(unisono_store* store);

/* A NULL address is a free port on loopback, and a NULL token a random one. */
UNISONO_API unisono_status unisono_store_server_create(const char* address, const char* token,
                                                       unisono_store_server** server);
UNISONO_API const char* unisono_store_server_address(const unisono_store_server* server);
UNISONO_API const char* unisono_store_server_token(const unisono_store_server* server);
UNISONO_API void unisono_store_server_destroy(unisono_store_server* server);

/* ---- Communicators. */

typedef struct unisono_clique_id {
  unsigned char bytes[128];
} unisono_clique_id;

UNISONO_API unisono_status unisono_clique_id_create(unisono_clique_id* id);
UNISONO_API unisono_status unisono_clique_id_create_across_hosts(unisono_clique_id* id);

UNISONO_API unisono_status unisono_connect(const unisono_options* options, unisono_comm** comm);
UNISONO_API unisono_status unisono_connect_store(const unisono_store* store, int rank, int size,
                                                 const unisono_options* options,
                                                 unisono_comm** comm);
UNISONO_API unisono_status unisono_connect_id(const unisono_clique_id* id, int rank, int size,
                                              const unisono_options* options, unisono_comm** comm);

/* Fills `comms`, which has room for `size` handles. */
UNISONO_API unisono_status unisono_in_process(int size, const unisono_options* options,
                                              unisono_comm** comms);

/* With UNISONO_NO_COLOR, `*part` becomes NULL. With NULL options, `*part` takes those of `comm`. */
UNISONO_API unisono_status unisono_split(unisono_comm* comm, int color, int key,
                                         const unisono_options* options, unisono_comm** part);

/* With NULL options, `*survivors` takes those of `comm`. The caller still destroys `comm`. */
UNISONO_API unisono_status unisono_shrink(unisono_comm* comm, const unisono_options* options,
                                          unisono_comm** survivors);
/* As unisono_shrink, but the `count` ranks in `gone` count as dead. All callers name the same
 * ranks. If the two sides of a cut network name each other, both go on. */
UNISONO_API unisono_status unisono_shrink_without(unisono_comm* comm, const int* gone, size_t count,
                                                  const unisono_options* options,
                                                  unisono_comm** survivors);
/* A NULL store is the job's own. If no newcomer is waiting, `*grown` becomes NULL. The caller still
 * destroys `comm`. */
UNISONO_API unisono_status unisono_grow(unisono_comm* comm, int at_least,
                                        const unisono_store* store, unisono_comm** grown);
UNISONO_API unisono_status unisono_join(const unisono_store* store, const unisono_options* options,
                                        unisono_comm** comm);

/* An array of unisono_size() entries: the rank that each member had before the shrink. NULL if
 * `comm` is not from a shrink. */
UNISONO_API const int* unisono_parent_ranks(const unisono_comm* comm);

UNISONO_API void unisono_comm_destroy(unisono_comm* comm);

/* These give -1 or NULL on an error. The name lives as long as `comm`. */
UNISONO_API int unisono_rank(const unisono_comm* comm);
UNISONO_API int unisono_job_rank(const unisono_comm* comm);
UNISONO_API const char* unisono_comm_name(const unisono_comm* comm);
UNISONO_API int unisono_size(const unisono_comm* comm);

UNISONO_API unisono_status unisono_abort(unisono_comm* comm);
UNISONO_API unisono_status unisono_health(const unisono_comm* comm);
UNISONO_API unisono_status unisono_last_algorithm(const unisono_comm* comm,
                                                  unisono_algorithm* algorithm);

/* The fields of the C++ struct Statistics. */
typedef int32_t unisono_statistic;
enum {
  UNISONO_STAT_CALLS = 0,
  UNISONO_STAT_TRANSFERS = 1,
  UNISONO_STAT_BYTES = 2,
  UNISONO_STAT_LAST_ARRIVALS = 3,
  UNISONO_STAT_WAITED_NANOS = 4,
  UNISONO_STAT_ELAPSED_NANOS = 5
};
UNISONO_API unisono_status unisono_get_statistic(const unisono_comm* comm, unisono_statistic which,
                                                 uint64_t* value);

/* ---- Where calls run. The last two parameters of each collective, send and receive are an
 * executor and a future.
 *
 * The executor may be NULL. If `future` is NULL, the call blocks. Otherwise the call returns at
 * once, and reports any error through the future. */

UNISONO_API unisono_status unisono_executor_create(unisono_executor** executor);
/* With UNISONO_NO_TIMEOUT, a call may stay pending for the whole job. */
#define UNISONO_NO_TIMEOUT INT64_MAX
UNISONO_API unisono_status unisono_executor_set_timeout(unisono_executor* executor, int64_t millis);
/* As Executor::with_label. The text is copied, and NULL removes the label. */
UNISONO_API unisono_status unisono_executor_set_label(unisono_executor* executor,
                                                      const char* label);
/* As Executor::with_shape. The dimensions are copied. */
UNISONO_API unisono_status unisono_executor_set_shape(unisono_executor* executor,
                                                      const int64_t* dimensions, size_t count);
/* As unisono::on(stream). A call then only enqueues, with or without a future. */
UNISONO_API unisono_status unisono_executor_set_stream(unisono_executor* executor, void* stream);
UNISONO_API void unisono_executor_destroy(unisono_executor* executor);

UNISONO_API unisono_status unisono_future_wait(const unisono_future* future);
/* Gives UNISONO_TIMEOUT if the call has not ended within `millis`. The call itself goes on. */
UNISONO_API unisono_status unisono_future_wait_for(const unisono_future* future, int64_t millis);
UNISONO_API unisono_status unisono_future_ready(const unisono_future* future, int* ready);

/* If `status` is not UNISONO_OK, the callback can get the details from unisono_last_error(). */
UNISONO_API unisono_status unisono_future_on_done(
    const unisono_future* future, void (*callback)(void* user, unisono_status status), void* user);
UNISONO_API void unisono_future_destroy(unisono_future* future);

/* ---- Collectives. `count` is the number of elements in one block. For the in-place form, pass the
 * same pointer as `in` and `out`, or let one point to this rank's block of the other. */

UNISONO_API unisono_status unisono_all_reduce(unisono_comm* comm, const void* in, void* out,
                                              size_t count, unisono_dtype dtype, unisono_op op,
                                              const unisono_executor* executor,
                                              unisono_future** future);
UNISONO_API unisono_status unisono_reduce(unisono_comm* comm, const void* in, void* out,
                                          size_t count, unisono_dtype dtype, int root,
                                          unisono_op op, const unisono_executor* executor,
                                          unisono_future** future);
UNISONO_API unisono_status unisono_reduce_scatter(unisono_comm* comm, const void* in, void* out,
                                                  size_t count, unisono_dtype dtype, unisono_op op,
                                                  const unisono_executor* executor,
                                                  unisono_future** future);
UNISONO_API unisono_status unisono_all_gather(unisono_comm* comm, const void* in, void* out,
                                              size_t count, unisono_dtype dtype,
                                              const unisono_executor* executor,
                                              unisono_future** future);
UNISONO_API unisono_status unisono_all_to_all(unisono_comm* comm, const void* in, void* out,
                                              size_t count, unisono_dtype dtype,
                                              const unisono_executor* executor,
                                              unisono_future** future);
UNISONO_API unisono_status unisono_broadcast(unisono_comm* comm, const void* in, void* out,
                                             size_t count, unisono_dtype dtype, int root,
                                             const unisono_executor* executor,
                                             unisono_future** future);
UNISONO_API unisono_status unisono_gather(unisono_comm* comm, const void* in, void* out,
                                          size_t count, unisono_dtype dtype, int root,
                                          const unisono_executor* executor,
                                          unisono_future** future);
UNISONO_API unisono_status unisono_scatter(unisono_comm* comm, const void* in, void* out,
                                           size_t count, unisono_dtype dtype, int root,
                                           const unisono_executor* executor,
                                           unisono_future** future);
UNISONO_API unisono_status unisono_permute(unisono_comm* comm, const void* in, void* out,
                                           size_t count, unisono_dtype dtype, int source,
                                           const int* targets, size_t target_count,
                                           const unisono_executor* executor,
                                           unisono_future** future);
UNISONO_API unisono_status unisono_barrier(unisono_comm* comm, const unisono_executor* executor,
                                           unisono_future** future);

/* The uneven forms. Each list has an entry for every rank, and is copied at the call. */

UNISONO_API unisono_status unisono_reduce_scatter_uneven(unisono_comm* comm, const void* const* in,
                                                         const size_t* counts, void* out,
                                                         unisono_dtype dtype, unisono_op op,
                                                         const unisono_executor* executor,
                                                         unisono_future** future);
UNISONO_API unisono_status unisono_all_gather_uneven(unisono_comm* comm, const void* in,
                                                     void* const* out, const size_t* counts,
                                                     unisono_dtype dtype,
                                                     const unisono_executor* executor,
                                                     unisono_future** future);
UNISONO_API unisono_status unisono_all_to_all_uneven(unisono_comm* comm, const void* const* in,
                                                     const size_t* in_counts, void* const* out,
                                                     const size_t* out_counts, unisono_dtype dtype,
                                                     const unisono_executor* executor,
                                                     unisono_future** future);
/* Here the list and `counts` are read only on `root`. `count` is that of this rank's own block. */
UNISONO_API unisono_status unisono_gather_uneven(unisono_comm* comm, const void* in, size_t count,
                                                 void* const* out, const size_t* counts,
                                                 unisono_dtype dtype, int root,
                                                 const unisono_executor* executor,
                                                 unisono_future** future);
UNISONO_API unisono_status unisono_scatter_uneven(unisono_comm* comm, const void* const* in,
                                                  const size_t* counts, void* out, size_t count,
                                                  unisono_dtype dtype, int root,
                                                  const unisono_executor* executor,
                                                  unisono_future** future);

/* ---- Sends and receives. Unless `sender` is NULL, `*sender` holds the sending rank once the call
 * has ended. */

typedef struct unisono_transfer {
  int is_send;
  void* data; /* a send does not write to it */
  size_t count;
  unisono_dtype dtype;
  int peer;
  int tag;
  int* sender;
} unisono_transfer;

UNISONO_API unisono_status unisono_send(unisono_comm* comm, const void* in, size_t count,
                                        unisono_dtype dtype, int target, int tag,
                                        const unisono_executor* executor, unisono_future** future);
UNISONO_API unisono_status unisono_recv(unisono_comm* comm, void* out, size_t count,
                                        unisono_dtype dtype, int source, int tag, int* sender,
                                        const unisono_executor* executor, unisono_future** future);
/* Takes a message of up to `count` elements. Once the call has ended, `*received` holds its count.
 */
UNISONO_API unisono_status unisono_recv_up_to(unisono_comm* comm, void* out, size_t count,
                                              size_t* received, unisono_dtype dtype, int source,
                                              int tag, int* sender,
                                              const unisono_executor* executor,
                                              unisono_future** future);
UNISONO_API unisono_status unisono_group(unisono_comm* comm, const unisono_transfer* transfers,
                                         size_t count, const unisono_executor* executor,
                                         unisono_future** future);

/* ---- Symmetric memory. `remote` and `signal` point into this rank's copy of an array. */

UNISONO_API unisono_status unisono_allocate(unisono_comm* comm, size_t count, unisono_dtype dtype,
                                            unisono_array** array);
UNISONO_API unisono_status unisono_allocate_on_device(unisono_comm* comm, size_t count,
                                                      unisono_dtype dtype, unisono_array** array);
UNISONO_API void* unisono_array_data(const unisono_array* array);
UNISONO_API unisono_status unisono_array_peer(const unisono_array* array, int rank, void** data);
UNISONO_API void unisono_array_destroy(unisono_array* array);

UNISONO_API unisono_status unisono_put(unisono_comm* comm, void* remote, const void* local,
                                       size_t count, unisono_dtype dtype, int target,
                                       const unisono_executor* executor);
UNISONO_API unisono_status unisono_get(unisono_comm* comm, void* local, const void* remote,
                                       size_t count, unisono_dtype dtype, int source,
                                       const unisono_executor* executor);
UNISONO_API unisono_status unisono_put_signal(unisono_comm* comm, void* remote, const void* local,
                                              size_t count, unisono_dtype dtype, uint64_t* signal,
                                              uint64_t value, unisono_signal_op op, int target,
                                              const unisono_executor* executor);

/* `seen` may be NULL. */
UNISONO_API unisono_status unisono_wait_signal(unisono_comm* comm, const uint64_t* signal,
                                               unisono_compare compare, uint64_t value, int source,
                                               const unisono_executor* executor, uint64_t* seen);
UNISONO_API unisono_status unisono_fence(unisono_comm* comm, const unisono_executor* executor);
UNISONO_API unisono_status unisono_quiet(unisono_comm* comm, const unisono_executor* executor);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*) */

#endif
