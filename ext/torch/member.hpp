// The part of a backend that joins a group, makes further groups from it, and leaves.
#pragma once

#include <torch/version.h>

#include <random>
#include <set>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "../shared_group.hpp"
#include "session.hpp"

namespace unisono::pytorch {

class Member : public c10d::Backend {
 public:
  // The backend is unusable until connect() or reconfigure(). Of `options`, only the time-out, the
  // name and the job's ranks count.
  Member(c10::intrusive_ptr<c10d::Store> store, int rank, int size, unisono::Options options,
         const char* name = "unisono")
      : c10d::Backend(rank, size),
        store_(std::move(store)),
        options_(std::move(options)),
        session_(open(name, options_.timeout)) {
    init();
  }

  void connect(const std::string& prefix = "", std::function<bool()> gives_up = nullptr) {
    unisono::Options given = options_;
    given.interrupted = std::move(gives_up);
    session_->form(given, [&](const unisono::Options& options) {
      return unisono::connect(prefixed_store(std::make_shared<TorchStore>(store_), prefix), rank_,
                              size_, options);
    });
  }

  // Ends the pending calls of every backend at exit. The wait is bounded because an exit handler
  // cannot tell sys.exit(1) from a normal end.
  static void drain_all(bool in_trouble) {
    using namespace std::chrono_literals;
    const auto live = (std::scoped_lock(registry().mutex), registry().sessions);
    for (const auto& weak : live) {
      const auto session = weak.lock();
      if (!session) continue;
      session->drain(in_trouble ? 0s : 5s, 1s);
      // No callback may run once the interpreter shuts down.
      if (session->group().pending_receives != 0) session->close(0s);
    }
  }

  Session& session() const { return *session_; }
  python::SharedGroup share() const {
    return {session_->usable_communicator(), [weak = std::weak_ptr(session_)](bool blocks) {
              if (const auto session = weak.lock()) session->admit_direct_collective(blocks);
            }};
  }

  // NOLINTNEXTLINE(readability-const-return-type)
  const std::string getBackendName() const override { return session_->backend_name; }
  c10::intrusive_ptr<Options> getBackendOptions() override {
    return c10::make_intrusive<Options>("unisono", session_->group().timeout.load());
  }
  void setTimeout(std::chrono::milliseconds timeout) override {
    session_->group().timeout = timeout;
  }
  void waitForPendingWorks() override { session_->drain(no_timeout, no_timeout); }
  void shutdown() override { session_->close(); }
  void abort() override {
    if (const auto comm = session_->group().communicator()) comm->abort();
  }

  bool supportsSplitting() const override { return true; }
  c10::intrusive_ptr<c10d::Backend> split(const c10::intrusive_ptr<c10d::Store>& store,
                                          const std::vector<int>& ranks,
                                          const c10::intrusive_ptr<Options>& options) override {
    const auto own = std::ranges::find(ranks, rank_);
    if (own == ranks.end()) return nullptr;
    unisono::Options part{.timeout = options->timeout, .name = options->group_name};
    for (const int rank : ranks)
      part.job_ranks.push_back(options_.job_ranks.empty() ? rank : options_.job_ranks.at(rank));
    return connected(store, static_cast<int>(own - ranks.begin()), static_cast<int>(ranks.size()),
                     part);
  }
  c10::intrusive_ptr<c10d::Backend> merge(const c10::intrusive_ptr<c10d::Store>& store,
                                          const c10::intrusive_ptr<Options>& options,
                                          const int& rank, const int& size) override {
    return connected(store, rank, size, {.timeout = options->timeout, .name = options->group_name});
  }

#if TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 10
  bool supportsShrinking() const override { return true; }
  c10::intrusive_ptr<c10d::Backend> shrink(const std::vector<int64_t>& excluded, int flags,
                                           const c10::intrusive_ptr<Options>& options) override {
    using namespace std::chrono_literals;
    const std::shared_ptr<Communicator> old = session_->usable_communicator();
    const bool aborts = flags != 0;
    session_->drain(aborts ? 0ms : no_timeout, 0ms);
    const std::vector<int> gone(excluded.begin(), excluded.end());
    unisono::Options next{.timeout = options ? options->timeout : session_->group().timeout.load(),
                          .name = options_.name};
    for (int rank = 0; rank < size_; ++rank) {
      if (std::ranges::count(gone, rank) == 0)
        next.job_ranks.push_back(options_.job_ranks.empty() ? rank : options_.job_ranks[rank]);
    }
    const auto below = std::ranges::count_if(gone, [&](int rank) { return rank < rank_; });
    auto backend = make_like(store_, rank_ - static_cast<int>(below),
                             static_cast<int>(next.job_ranks.size()), next);
    backend->session_->form(next, [&](const unisono::Options& completed) {
      if (!survivors_) survivors_ = old->shrink_without(gone, completed);
      // PyTorch works the new ranks out from the list, so no other rank may be missing.
      for (int rank = 0; rank < size_; ++rank) {
        if (std::ranges::count(gone, rank) + std::ranges::count(survivors_.parent_ranks(), rank) ==
            0)
          throw Error(Code::peer_lost,
                      c10::str("shrink_group: rank ", rank, " is gone, but was not excluded"),
                      {rank});
      }
      if (survivors_.size() != backend->getSize())
        throw Error(Code::invalid_argument,
                    "shrink_group: a second try must exclude just the ranks that are gone");
      return std::move(survivors_);
    });
    return backend;
  }
#endif

#ifdef C10D_BACKEND_HAS_RECONFIGURE
  bool supportsReconfigure() const override { return true; }
  c10d::ReconfigureHandle get_reconfigure_handle() const override { return handle_; }
  // The ranks meet in the store that they were created with.
  c10::intrusive_ptr<c10d::Work> reconfigure(const c10d::ReconfigureOptions& options) override {
    std::vector<std::string> handles;
    std::visit([&](const auto& all) { handles.assign(all.begin(), all.end()); }, options.handles);
    if (options.handles.index() == 0) std::ranges::sort(handles);
    TORCH_CHECK(std::ranges::count(handles, handle_) == 1,
                "unisono: the handles must have this rank's own, once");
    TORCH_CHECK(uuids_.insert(options.uuid).second, "unisono: the uuid ", options.uuid,
                " was already used");
    rank_ = static_cast<int>(std::ranges::find(handles, handle_) - handles.begin());
    size_ = static_cast<int>(handles.size());
    options_.job_ranks.clear();
    options_.timeout = options.timeout.value_or(session_->group().timeout.load());
    connect(c10::str("reconfigure/", options.uuid, "/"));
    auto work = session_->make_work({c10d::OpType::UNKNOWN, "reconfigure"}, {}, {});
    work->complete(nullptr);
    return work;
  }
#endif

 protected:
  // A backend of the same class, not yet connected.
  virtual c10::intrusive_ptr<Member> make_like(const c10::intrusive_ptr<c10d::Store>& store,
                                               int rank, int size,
                                               const unisono::Options& options) const = 0;

  const c10::intrusive_ptr<c10d::Store>& store() const { return store_; }

 private:
  struct Registry {
    std::mutex mutex;
    std::vector<std::weak_ptr<Session>> sessions;
  };

  static Registry& registry() {
    static auto* const instance = new Registry();
    return *instance;
  }

  c10::intrusive_ptr<Member> connected(const c10::intrusive_ptr<c10d::Store>& store, int rank,
                                       int size, const unisono::Options& options) {
    auto backend = make_like(store, rank, size, options);
    backend->connect();
    return backend;
  }

  static std::shared_ptr<Session> open(const char* name, std::chrono::milliseconds timeout) {
    auto session = std::make_shared<Session>(name, timeout);
    const std::scoped_lock lock(registry().mutex);
    std::erase_if(registry().sessions, [](const auto& weak) { return weak.expired(); });
    registry().sessions.push_back(session);
    return session;
  }

  c10::intrusive_ptr<c10d::Store> store_;
  unisono::Options options_;
  std::shared_ptr<Session> session_;
  Communicator survivors_;  // of a shrink whose list was incomplete, for the next try
#ifdef C10D_BACKEND_HAS_RECONFIGURE
  std::string handle_ = c10::str("unisono:", std::random_device()(), "-", std::random_device()());
  std::set<int64_t> uuids_;
#endif
};

}  // namespace unisono::pytorch
