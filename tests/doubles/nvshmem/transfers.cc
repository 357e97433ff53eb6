// The NVSHMEM double's puts, gets and signals. Each is complete at its target when its stream moves
// on.
#include <cstring>

#include "double.hpp"

using namespace nvshmem_double;

namespace {

// A network adapter reaches only memory that is registered with it.
void require_reachable(const void* local, size_t bytes, int pe) {
  require(pe >= 0 && pe < job.pes, "there is no such PE");
  if (pe != job.pe && simulator::has_defect("nvshmem_remote")) Symmetric(local, bytes).on(job.pe);
}

std::atomic_ref<uint64_t> signal_at(const Symmetric& place, int pe) {
  return std::atomic_ref(*reinterpret_cast<uint64_t*>(place.on(pe)));
}

void put(void* dest, const void* source, size_t bytes, int pe, CUstream stream) {
  require_reachable(source, bytes, pe);
  const Symmetric to(dest, bytes);
  if (bytes > 0) submit(stream, [=] { std::memmove(to.on(pe), source, bytes); });
}

void send_signal(uint64_t* address, uint64_t value, int op, int pe, CUstream stream) {
  require(pe >= 0 && pe < job.pes, "there is no such PE");
  require(op == NVSHMEM_SIGNAL_SET || op == NVSHMEM_SIGNAL_ADD, "there is no such operation");
  const Symmetric place(address, sizeof(uint64_t), sizeof(uint64_t));
  submit(stream, [=] {
    const std::atomic_ref<uint64_t> word = signal_at(place, pe);
    order_for_tsan();
    op == NVSHMEM_SIGNAL_SET ? word.exchange(value) : word.fetch_add(value);
  });
}

bool compares(uint64_t a, int cmp, uint64_t b) {
  if (a == b) return cmp == NVSHMEM_CMP_EQ || cmp == NVSHMEM_CMP_LE || cmp == NVSHMEM_CMP_GE;
  if (a < b) return cmp == NVSHMEM_CMP_NE || cmp == NVSHMEM_CMP_LE || cmp == NVSHMEM_CMP_LT;
  return cmp == NVSHMEM_CMP_NE || cmp == NVSHMEM_CMP_GE || cmp == NVSHMEM_CMP_GT;
}

}  // namespace

void nvshmemx_putmem_on_stream(void* dest, const void* source, size_t bytes, int pe,
                               cudaStream_t cstrm) {
  const Entry entry(Entry::same_device);
  put(dest, source, bytes, pe, cstrm);
}

void nvshmemx_putmem_signal_on_stream(void* dest, const void* source, size_t bytes,
                                      uint64_t* sig_addr, uint64_t signal, int sig_op, int pe,
                                      cudaStream_t cstrm) {
  const Entry entry(Entry::same_device);
  put(dest, source, bytes, pe, cstrm);
  send_signal(sig_addr, signal, sig_op, pe, cstrm);
}

void nvshmemx_signal_op_on_stream(uint64_t* sig_addr, uint64_t signal, int sig_op, int pe,
                                  cudaStream_t cstrm) {
  const Entry entry(Entry::same_device);
  send_signal(sig_addr, signal, sig_op, pe, cstrm);
}

void nvshmemx_getmem_on_stream(void* dest, const void* source, size_t bytes, int pe,
                               cudaStream_t cstrm) {
  const Entry entry(Entry::same_device);
  require_reachable(dest, bytes, pe);
  const Symmetric from(source, bytes);
  if (bytes > 0) submit(cstrm, [=] { std::memmove(dest, from.on(pe), bytes); });
}

void nvshmemx_signal_wait_until_on_stream(uint64_t* sig_addr, int cmp, uint64_t cmp_value,
                                          cudaStream_t cstream) {
  const Entry entry(Entry::own_device);
  require(cmp >= NVSHMEM_CMP_EQ && cmp <= NVSHMEM_CMP_GE, "there is no such comparison");
  const Symmetric place(sig_addr, sizeof(uint64_t), sizeof(uint64_t));
  submit(cstream,
         [=] { wait_until([&] { return compares(signal_at(place, job.pe), cmp, cmp_value); }); });
}

void nvshmemx_quiet_on_stream(cudaStream_t cstrm) {
  const Entry entry(Entry::same_device);
  submit(cstrm, [] {});
}
