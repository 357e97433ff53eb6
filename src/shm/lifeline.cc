// The thread that holds a Lifeline's robust mutex.
#include "shm/lifeline.hpp"

#include "core/errors.hpp"
#include "os/process.hpp"

namespace unisono::internal {
namespace {

int initialise_and_lock(pthread_mutex_t& mutex) {
  pthread_mutexattr_t attributes;
  pthread_mutexattr_init(&attributes);
  pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
  pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
  const int status = pthread_mutex_init(&mutex, &attributes);
  pthread_mutexattr_destroy(&attributes);
  return status != 0 ? status : pthread_mutex_lock(&mutex);
}

}  // namespace

Lifeline::Lifeline(pthread_mutex_t& mutex) {
  auto held = held_.get_future();
  holder_ = start_thread("unisono-alive", [this, &mutex, release = release_.get_future().share()] {
    const int status = initialise_and_lock(mutex);
    held_.set_value(status);
    if (status != 0) return;
    release.wait();
    pthread_mutex_unlock(&mutex);
  });
  if (const int status = held.get(); status != 0) {
    holder_.join();
    throw os_error("cannot use a robust mutex", status);
  }
}

Lifeline::~Lifeline() {
  release_.set_value();
  holder_.join();
}

}  // namespace unisono::internal
