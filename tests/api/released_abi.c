/* What released C programs rely on. This compiles and links only while the header and the library
 * still agree with it. Add to it at a release, and never change a line. */
#include <unisono/unisono.h>

#define VALUE(name, value) _Static_assert((name) == (value), #name)
#define LAYOUT(type, size, align) \
  _Static_assert(sizeof(type) == (size) && _Alignof(type) == (align), #type)
#define FIELD(type, name, at, size) \
  _Static_assert(offsetof(type, name) == (at) && sizeof(((type*)0)->name) == (size), #name)
#define FUNCTION(result, name, ...) result (*const kept_##name)(__VA_ARGS__) = name

typedef int32_t unisono_status;
typedef int32_t unisono_dtype;
typedef int32_t unisono_op;
typedef int32_t unisono_algorithm;
typedef int32_t unisono_signal_op;
typedef int32_t unisono_compare;
typedef int (*unisono_combine_fn)(void* user, const void* left, const void* right, void* out,
                                  size_t count);
typedef unisono_status (*unisono_store_set_fn)(void* user, const char* key, size_t key_bytes,
                                               const char* value, size_t value_bytes,
                                               int64_t timeout_millis);
typedef unisono_status (*unisono_store_get_fn)(void* user, const char* key, size_t key_bytes,
                                               unisono_value* value, int64_t timeout_millis);
typedef int32_t unisono_statistic;

LAYOUT(unisono_clique_id, 128, 1);
LAYOUT(unisono_transfer, 48, 8);
FIELD(unisono_transfer, is_send, 0, 4);
FIELD(unisono_transfer, data, 8, 8);
FIELD(unisono_transfer, count, 16, 8);
FIELD(unisono_transfer, dtype, 24, 4);
FIELD(unisono_transfer, peer, 28, 4);
FIELD(unisono_transfer, tag, 32, 4);
FIELD(unisono_transfer, sender, 40, 8);

VALUE(UNISONO_OK, 0);
VALUE(UNISONO_INVALID_ARGUMENT, 1);
VALUE(UNISONO_UNSUPPORTED, 2);
VALUE(UNISONO_MISMATCH, 3);
VALUE(UNISONO_TIMEOUT, 4);
VALUE(UNISONO_PEER_LOST, 5);
VALUE(UNISONO_ABORTED, 6);
VALUE(UNISONO_OUT_OF_MEMORY, 7);
VALUE(UNISONO_SYSTEM, 8);
VALUE(UNISONO_BOOLEAN, 0);
VALUE(UNISONO_I8, 1);
VALUE(UNISONO_U8, 2);
VALUE(UNISONO_I16, 3);
VALUE(UNISONO_U16, 4);
VALUE(UNISONO_I32, 5);
VALUE(UNISONO_U32, 6);
VALUE(UNISONO_I64, 7);
VALUE(UNISONO_U64, 8);
VALUE(UNISONO_F8E4M3FN, 9);
VALUE(UNISONO_F8E5M2, 10);
VALUE(UNISONO_F16, 11);
VALUE(UNISONO_BF16, 12);
VALUE(UNISONO_F32, 13);
VALUE(UNISONO_F64, 14);
VALUE(UNISONO_C64, 15);
VALUE(UNISONO_C128, 16);
VALUE(UNISONO_SUM, 0);
VALUE(UNISONO_PROD, 1);
VALUE(UNISONO_MIN, 2);
VALUE(UNISONO_MAX, 3);
VALUE(UNISONO_AVG, 4);
VALUE(UNISONO_BIT_AND, 5);
VALUE(UNISONO_BIT_OR, 6);
VALUE(UNISONO_BIT_XOR, 7);
VALUE(UNISONO_AUTOMATIC, 0);
VALUE(UNISONO_INLINED, 1);
VALUE(UNISONO_ONE_SHOT, 2);
VALUE(UNISONO_TWO_SHOT, 3);
VALUE(UNISONO_DIRECT, 4);
VALUE(UNISONO_VENDOR, 5);
VALUE(UNISONO_MULTIMEM, 6);
VALUE(UNISONO_SIGNAL_SET, 0);
VALUE(UNISONO_SIGNAL_ADD, 1);
VALUE(UNISONO_EQ, 0);
VALUE(UNISONO_NE, 1);
VALUE(UNISONO_GT, 2);
VALUE(UNISONO_GE, 3);
VALUE(UNISONO_LT, 4);
VALUE(UNISONO_LE, 5);
VALUE(UNISONO_ANY_SOURCE, -1);
VALUE(UNISONO_NO_SOURCE, -1);
VALUE(UNISONO_NO_COLOR, -1);
VALUE(UNISONO_STAT_CALLS, 0);
VALUE(UNISONO_STAT_TRANSFERS, 1);
VALUE(UNISONO_STAT_BYTES, 2);
VALUE(UNISONO_STAT_LAST_ARRIVALS, 3);
VALUE(UNISONO_STAT_WAITED_NANOS, 4);
VALUE(UNISONO_STAT_ELAPSED_NANOS, 5);

FUNCTION(const char*, unisono_version, void);
FUNCTION(size_t, unisono_size_of, unisono_dtype);
FUNCTION(const char*, unisono_status_name, unisono_status);
FUNCTION(const char*, unisono_last_error, void);
FUNCTION(const int*, unisono_last_error_ranks, size_t*);
FUNCTION(unisono_status, unisono_options_create, unisono_options**);
FUNCTION(void, unisono_options_destroy, unisono_options*);
FUNCTION(unisono_status, unisono_options_set_timeout, unisono_options*, int64_t);
FUNCTION(unisono_status, unisono_options_set_warn_after, unisono_options*, int64_t);
FUNCTION(unisono_status, unisono_options_set_algorithm, unisono_options*, unisono_algorithm);
FUNCTION(unisono_status, unisono_options_set_backend, unisono_options*, const char*);
FUNCTION(unisono_status, unisono_options_set_device, unisono_options*, int);
FUNCTION(unisono_status, unisono_options_set_reproducible, unisono_options*, int);
FUNCTION(unisono_status, unisono_options_set_multimem, unisono_options*, int);
FUNCTION(unisono_status, unisono_options_set_blocking_communicators, unisono_options*, int);
FUNCTION(unisono_status, unisono_options_set_name, unisono_options*, const char*);
FUNCTION(unisono_status, unisono_options_set_job_ranks, unisono_options*, const int*, size_t);
FUNCTION(unisono_status, unisono_options_set_interrupted, unisono_options* options,
         int (*interrupted)(void* user), void* user);
FUNCTION(unisono_status, unisono_op_create, const char*, size_t, unisono_combine_fn, void*,
         unisono_op*);
FUNCTION(void, unisono_op_destroy, unisono_op);
FUNCTION(unisono_status, unisono_value_assign, unisono_value*, const char*, size_t);
FUNCTION(unisono_status, unisono_custom_store, unisono_store_set_fn, unisono_store_get_fn, void*,
         unisono_store**);
FUNCTION(unisono_status, unisono_memory_store, unisono_store**);
FUNCTION(unisono_status, unisono_file_store, const char*, unisono_store**);
FUNCTION(unisono_status, unisono_tcp_store, const char*, const char*, unisono_store**);
FUNCTION(unisono_status, unisono_prefixed_store, const unisono_store*, const char*,
         unisono_store**);
FUNCTION(void, unisono_store_destroy, unisono_store*);
FUNCTION(unisono_status, unisono_store_server_create, const char*, const char*,
         unisono_store_server**);
FUNCTION(const char*, unisono_store_server_address, const unisono_store_server*);
FUNCTION(const char*, unisono_store_server_token, const unisono_store_server*);
FUNCTION(void, unisono_store_server_destroy, unisono_store_server*);
FUNCTION(unisono_status, unisono_clique_id_create, unisono_clique_id*);
FUNCTION(unisono_status, unisono_clique_id_create_across_hosts, unisono_clique_id*);
FUNCTION(unisono_status, unisono_connect, const unisono_options*, unisono_comm**);
FUNCTION(unisono_status, unisono_connect_store, const unisono_store*, int, int,
         const unisono_options*, unisono_comm**);
FUNCTION(unisono_status, unisono_connect_id, const unisono_clique_id*, int, int,
         const unisono_options*, unisono_comm**);
FUNCTION(unisono_status, unisono_in_process, int, const unisono_options*, unisono_comm**);
FUNCTION(unisono_status, unisono_split, unisono_comm*, int, int, const unisono_options*,
         unisono_comm**);
FUNCTION(unisono_status, unisono_shrink, unisono_comm*, const unisono_options*, unisono_comm**);
FUNCTION(unisono_status, unisono_shrink_without, unisono_comm*, const int*, size_t,
         const unisono_options*, unisono_comm**);
FUNCTION(unisono_status, unisono_grow, unisono_comm*, int, const unisono_store*, unisono_comm**);
FUNCTION(unisono_status, unisono_join, const unisono_store*, const unisono_options*,
         unisono_comm**);
FUNCTION(const int*, unisono_parent_ranks, const unisono_comm*);
FUNCTION(void, unisono_comm_destroy, unisono_comm*);
FUNCTION(int, unisono_rank, const unisono_comm*);
FUNCTION(int, unisono_job_rank, const unisono_comm*);
FUNCTION(const char*, unisono_comm_name, const unisono_comm*);
FUNCTION(int, unisono_size, const unisono_comm*);
FUNCTION(unisono_status, unisono_abort, unisono_comm*);
FUNCTION(unisono_status, unisono_health, const unisono_comm*);
FUNCTION(unisono_status, unisono_last_algorithm, const unisono_comm*, unisono_algorithm*);
FUNCTION(unisono_status, unisono_get_statistic, const unisono_comm*, unisono_statistic, uint64_t*);
FUNCTION(unisono_status, unisono_executor_create, unisono_executor**);
FUNCTION(unisono_status, unisono_executor_set_timeout, unisono_executor*, int64_t);
FUNCTION(unisono_status, unisono_executor_set_label, unisono_executor*, const char*);
FUNCTION(unisono_status, unisono_executor_set_stream, unisono_executor*, void*);
FUNCTION(void, unisono_executor_destroy, unisono_executor*);
FUNCTION(unisono_status, unisono_future_wait, const unisono_future*);
FUNCTION(unisono_status, unisono_future_wait_for, const unisono_future*, int64_t);
FUNCTION(unisono_status, unisono_future_ready, const unisono_future*, int*);
FUNCTION(unisono_status, unisono_future_on_done, const unisono_future* future,
         void (*callback)(void* user, unisono_status status), void* user);
FUNCTION(void, unisono_future_destroy, unisono_future*);
FUNCTION(unisono_status, unisono_all_reduce, unisono_comm*, const void*, void*, size_t,
         unisono_dtype, unisono_op, const unisono_executor*, unisono_future**);
FUNCTION(unisono_status, unisono_reduce, unisono_comm*, const void*, void*, size_t, unisono_dtype,
         int, unisono_op, const unisono_executor*, unisono_future**);
FUNCTION(unisono_status, unisono_reduce_scatter, unisono_comm*, const void*, void*, size_t,
         unisono_dtype, unisono_op, const unisono_executor*, unisono_future**);
FUNCTION(unisono_status, unisono_all_gather, unisono_comm*, const void*, void*, size_t,
         unisono_dtype, const unisono_executor*, unisono_future**);
FUNCTION(unisono_status, unisono_all_to_all, unisono_comm*, const void*, void*, size_t,
         unisono_dtype, const unisono_executor*, unisono_future**);
FUNCTION(unisono_status, unisono_broadcast, unisono_comm*, const void*, void*, size_t,
         unisono_dtype, int, const unisono_executor*, unisono_future**);
FUNCTION(unisono_status, unisono_gather, unisono_comm*, const void*, void*, size_t, unisono_dtype,
         int, const unisono_executor*, unisono_future**);
FUNCTION(unisono_status, unisono_scatter, unisono_comm*, const void*, void*, size_t, unisono_dtype,
         int, const unisono_executor*, unisono_future**);
FUNCTION(unisono_status, unisono_permute, unisono_comm*, const void*, void*, size_t, unisono_dtype,
         int, const int*, size_t, const unisono_executor*, unisono_future**);
FUNCTION(unisono_status, unisono_barrier, unisono_comm*, const unisono_executor*, unisono_future**);
FUNCTION(unisono_status, unisono_reduce_scatter_uneven, unisono_comm*, const void* const*,
         const size_t*, void*, unisono_dtype, unisono_op, const unisono_executor*,
         unisono_future**);
FUNCTION(unisono_status, unisono_all_gather_uneven, unisono_comm*, const void*, void* const*,
         const size_t*, unisono_dtype, const unisono_executor*, unisono_future**);
FUNCTION(unisono_status, unisono_all_to_all_uneven, unisono_comm*, const void* const*,
         const size_t*, void* const*, const size_t*, unisono_dtype, const unisono_executor*,
         unisono_future**);
FUNCTION(unisono_status, unisono_send, unisono_comm*, const void*, size_t, unisono_dtype, int, int,
         const unisono_executor*, unisono_future**);
FUNCTION(unisono_status, unisono_recv, unisono_comm*, void*, size_t, unisono_dtype, int, int, int*,
         const unisono_executor*, unisono_future**);
FUNCTION(unisono_status, unisono_group, unisono_comm*, const unisono_transfer*, size_t,
         const unisono_executor*, unisono_future**);
FUNCTION(unisono_status, unisono_allocate, unisono_comm*, size_t, unisono_dtype, unisono_array**);
FUNCTION(unisono_status, unisono_allocate_on_device, unisono_comm*, size_t, unisono_dtype,
         unisono_array**);
FUNCTION(void*, unisono_array_data, const unisono_array*);
FUNCTION(unisono_status, unisono_array_peer, const unisono_array*, int, void**);
FUNCTION(void, unisono_array_destroy, unisono_array*);
FUNCTION(unisono_status, unisono_put, unisono_comm*, void*, const void*, size_t, unisono_dtype, int,
         const unisono_executor*);
FUNCTION(unisono_status, unisono_get, unisono_comm*, void*, const void*, size_t, unisono_dtype, int,
         const unisono_executor*);
FUNCTION(unisono_status, unisono_put_signal, unisono_comm*, void*, const void*, size_t,
         unisono_dtype, uint64_t*, uint64_t, unisono_signal_op, int, const unisono_executor*);
FUNCTION(unisono_status, unisono_wait_signal, unisono_comm*, const uint64_t*, unisono_compare,
         uint64_t, int, const unisono_executor*, uint64_t*);
FUNCTION(unisono_status, unisono_fence, unisono_comm*, const unisono_executor*);
FUNCTION(unisono_status, unisono_quiet, unisono_comm*, const unisono_executor*);

int main(void) { return 0; }
