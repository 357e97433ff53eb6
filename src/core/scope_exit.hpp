// Running code when a scope ends, however it ends.
#pragma once

#include <utility>

namespace unisono::internal {

template <class Body>
class ScopeExit {
 public:
  explicit ScopeExit(Body body) : body_(std::move(body)) {}
  ScopeExit(const ScopeExit&) = delete;
  ScopeExit& operator=(const ScopeExit&) = delete;
  ~ScopeExit() { body_(); }

 private:
  Body body_;
};

}  // namespace unisono::internal
