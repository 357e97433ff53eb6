// The task queue and the worker loop of SerialThread.
#include "os/serial_thread.hpp"

#include "os/process.hpp"

namespace unisono::internal {

SerialThread::~SerialThread() {
  {
    const std::scoped_lock lock(queue_->mutex);
    queue_->closing = true;
    queue_->changed.notify_all();
  }
  if (is_current()) thread_.detach();
  if (thread_.joinable()) thread_.join();
}

void SerialThread::start() {
  const std::scoped_lock lock(queue_->mutex);
  if (!thread_.joinable()) thread_ = start_thread(name_, [queue = queue_] { serve(*queue); });
}

void SerialThread::post(std::function<void()> task) {
  start();
  const std::shared_ptr<Queue> queue = queue_;  // the task may destroy *this before post() returns
  {
    const std::scoped_lock lock(queue->mutex);
    queue->tasks.push_back(std::move(task));
    ++queue->posted;
  }
  queue->changed.notify_all();
}

uint64_t SerialThread::drain() {
  std::unique_lock lock(queue_->mutex);
  queue_->changed.wait(lock, [&] { return queue_->finished == queue_->posted || is_current(); });
  return queue_->posted;
}

void SerialThread::serve(Queue& queue) {
  std::unique_lock lock(queue.mutex);
  while (true) {
    queue.changed.wait(lock, [&] { return !queue.tasks.empty() || queue.closing; });
    if (queue.tasks.empty()) return;
    std::function<void()> task = std::move(queue.tasks.front());
    queue.tasks.pop_front();
    lock.unlock();
    task();
    task = nullptr;
    lock.lock();
    if (++queue.finished == queue.posted) queue.changed.notify_all();
  }
}

}  // namespace unisono::internal
