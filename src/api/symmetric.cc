// The public methods of SymmetricBuffer.
#include <unisono/symmetric.hpp>

#include "core/errors.hpp"
#include "core/one_sided.hpp"

namespace unisono {

SymmetricBuffer::SymmetricBuffer() noexcept = default;
SymmetricBuffer::~SymmetricBuffer() = default;

SymmetricBuffer::SymmetricBuffer(SymmetricBuffer&& other) noexcept
    : allocation_(std::move(other.allocation_)), own_(std::exchange(other.own_, {})) {}

SymmetricBuffer& SymmetricBuffer::operator=(SymmetricBuffer&& other) noexcept {
  allocation_ = std::move(other.allocation_);
  own_ = std::exchange(other.own_, {});
  return *this;
}

Buffer SymmetricBuffer::peer(int rank) const {
  if (!allocation_) internal::reject("this symmetric array was moved from, or never allocated");
  return {allocation_->copy_of(rank), own_.count(), own_.dtype()};
}

}  // namespace unisono
