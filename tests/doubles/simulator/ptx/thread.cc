// Interprets one thread's memory accesses, fences and control flow.
#include "thread.hpp"

#include <atomic>
#include <chrono>
#include <cstring>
#include <utility>

namespace simulator::ptx {
namespace {

unsigned element_bytes(const Instruction& instruction) { return instruction.type.bits / 8; }

unsigned total_bytes(const Instruction& instruction) {
  return element_bytes(instruction) * instruction.vector;
}

// Another process's kernels, and the host, see strong accesses as real atomics.
template <class Body>
uint64_t atomically(std::byte* data, unsigned bytes, const Body& body) {
  const auto as = [&]<class T>(T /*kind*/) -> uint64_t {
    return body(std::atomic_ref(*reinterpret_cast<T*>(data)));
  };
  if (bytes >= 4) return bytes == 8 ? as(uint64_t{}) : as(uint32_t{});
  return bytes == 2 ? as(uint16_t{}) : as(uint8_t{});
}

}  // namespace

Thread::Thread(BlockContext& block, ThreadOrder own, uint64_t* registers)
    : order(std::move(own)), block_(&block), registers_(registers) {
  registers[kZero] = 0;
  registers[kOne] = 1;
  registers[kParameters] = reinterpret_cast<uintptr_t>(block.parameters.data());
  registers[kThread] = order.id.thread;
  registers[kLane] = order.id.thread % 32;
  registers[kBlock] = order.id.block;
}

void Thread::crash(const Instruction& instruction, const char* why) const {
  throw Crash{std::string(why) + " in " + block_->kernel.name + ", " + name_thread(order.id) +
              ": " + std::string(instruction.text)};
}

Thread::Target Thread::locate(const Instruction& instruction, uint64_t address,
                              unsigned bytes) const {
  if (address % bytes != 0) crash(instruction, "a misaligned address");
  const std::vector<std::byte>& parameters = block_->parameters;
  if (instruction.opcode == Opcode::ld &&
      address - reinterpret_cast<uintptr_t>(parameters.data()) < parameters.size())
    return {reinterpret_cast<std::byte*>(address), nullptr, 0, false};

  if (instruction.space == Space::shared) address = kSharedWindow + static_cast<int32_t>(address);
  const size_t offset = address - kSharedWindow + block_->kernel.static_shared_bytes;
  if (offset < block_->shared.size() && offset + bytes <= block_->shared.size())
    return {&block_->shared[offset], &block_->shared_check, offset, false};

  const Mapping* mapping = find_mapping(address, bytes, order.id.device);
  if (mapping == nullptr || !mapping->memory) crash(instruction, "an illegal address");
  Memory& memory = *mapping->memory;
  return {reinterpret_cast<std::byte*>(address), &memory.check, address - mapping->start,
          memory.device != kHost && memory.device != order.id.device};
}

// Every device's memory counts as remote: even this GPU's own is reached through the NVSwitch.
std::vector<Thread::Target> Thread::locate_members(const Instruction& instruction,
                                                   uint64_t address) const {
  const Mapping* mapping = find_mapping(address, total_bytes(instruction), order.id.device);
  if (mapping == nullptr || mapping->members.empty() || address % total_bytes(instruction) != 0)
    crash(instruction, "no multicast address");
  std::vector<Target> targets;
  const size_t offset = address - mapping->start;
  targets.reserve(mapping->members.size());
  for (const auto& member : mapping->members)
    targets.push_back({member->data + offset, &member->check, offset, true});
  return targets;
}

// Race-checks an access, and counts its trips. The elements of a strong vector are separate
// accesses, while a weak vector is checked as one.
void Thread::check(const Instruction& instruction, const Target& target, int index, bool writes) {
  if (!instruction.semantics.strong && index != 0) return;
  const unsigned bytes =
      instruction.semantics.strong ? element_bytes(instruction) : total_bytes(instruction);
  const Opcode opcode = instruction.opcode;
  const bool reads = !writes || opcode == Opcode::atom;
  target.check->check({&instruction, target.offset + (index * bytes), bytes, reads, writes,
                       opcode == Opcode::multimem_ld || opcode == Opcode::multimem_st},
                      order);

  uint32_t& arrival = target.check->arrival(target.offset);
  const unsigned trip = target.remote ? 1 : 0;
  if (reads) trips.loaded = std::max({trips.loaded, trips.ready + (2 * trip), arrival + trip});
  if (writes && target.remote) {
    arrival = std::max(arrival, trips.loaded + 1);
    trips.acknowledged = std::max(trips.acknowledged, trips.loaded + 2);
  }
  traffic.end = std::max(traffic.end, trips.loaded);
}

uint64_t Thread::load_element(const Instruction& instruction, const Target& target, int index) {
  const unsigned bytes = element_bytes(instruction);
  if (target.check != nullptr) check(instruction, target, index, false);
  if (target.remote) traffic.bytes += bytes;
  std::byte* const data = target.data + (index * bytes);
  if (instruction.semantics.strong)
    return atomically(data, bytes, [](auto word) { return word.load(); });
  uint64_t value = 0;
  return std::memcpy(&value, data, bytes), value;
}

void Thread::store_element(const Instruction& instruction, const Target& target, int index,
                           uint64_t value) {
  if (target.remote && block_->drops_remote_writes) return;
  const unsigned bytes = element_bytes(instruction);
  check(instruction, target, index, true);
  std::byte* const data = target.data + (index * bytes);
  if (!instruction.semantics.strong) return void(std::memcpy(data, &value, bytes));
  atomically(data, bytes, [&](auto word) { return word.store(value), 0; });
}

void Thread::await_stores(Semantics semantics) {
  if (semantics.releases && semantics.scope == Scope::system)
    trips.ready = trips.loaded = std::max(trips.loaded, trips.acknowledged);
}

void Thread::load(const Instruction& instruction) {
  const uint64_t address = read(instruction.operands[instruction.vector]);
  if (instruction.opcode == Opcode::ld) {
    const Target target = locate(instruction, address, total_bytes(instruction));
    for (int i = 0; i < instruction.vector; ++i)
      output(instruction, i) = extend(load_element(instruction, target, i), instruction.type);
    if (!instruction.semantics.strong) return;
    has_polled_ = true;
    trips.ready = trips.loaded;
    return;
  }
  const std::vector<Target> members = locate_members(instruction, address);
  std::vector<uint64_t> elements(members.size());
  for (int i = 0; i < instruction.vector; ++i) {
    for (size_t member = 0; member < members.size(); ++member)
      elements[member] = load_element(instruction, members[member], i);
    output(instruction, i) = reduce(instruction, elements);
  }
}

void Thread::store(const Instruction& instruction) {
  await_stores(instruction.semantics);
  has_written = true;
  const uint64_t address = read(instruction.operands[0]);
  const auto store_to = [&](const Target& target) {
    for (int i = 0; i < instruction.vector; ++i)
      store_element(instruction, target, i, read(instruction.operands[i + 1]));
    return target.remote;
  };
  if (instruction.opcode == Opcode::multimem_st) {
    std::ranges::for_each(locate_members(instruction, address), store_to);
  } else if (!store_to(locate(instruction, address, total_bytes(instruction)))) {
    return;
  }
  traffic.bytes += total_bytes(instruction);
}

void Thread::update(const Instruction& instruction) {
  await_stores(instruction.semantics);
  const unsigned bytes = element_bytes(instruction);
  const Target target = locate(instruction, read(instruction.operands[1]), bytes);
  check(instruction, target, 0, true);
  Instruction step = instruction;
  step.opcode = instruction.combiner;
  output(instruction) = atomically(target.data, bytes, [&](auto word) {
    auto old = word.load();
    const auto next = [&] {
      return evaluate(step, {old, read(instruction.operands[2]), read(instruction.operands[3])});
    };
    while (!word.compare_exchange_weak(old, next())) {
    }
    return old;
  });
  if (target.remote) traffic.bytes += bytes;
  has_polled_ = true;
}

Thread::State Thread::run(unsigned accesses) {
  using enum Opcode;
  const Instruction* const code = block_->kernel.code.data();
  while (accesses > 0) {
    const Instruction& instruction = code[next_++];
    const Operand* const operands = instruction.operands.data();
    ++steps;
    if ((registers_[instruction.guard] != 0) == instruction.guard_negated) continue;
    switch (instruction.opcode) {
      case pack: {
        const auto bits =
            static_cast<uint8_t>(instruction.type.bits / (instruction.operand_count - 1));
        uint64_t whole = 0;
        for (int i = 1; i < instruction.operand_count; ++i)
          whole |= extend(read(operands[i]), {.bits = bits}) << ((i - 1) * bits);
        output(instruction) = whole;
        break;
      }
      case unpack: {
        const auto bits = static_cast<uint8_t>(instruction.type.bits / instruction.outputs);
        const uint64_t whole = read(operands[instruction.outputs]);
        for (int i = 0; i < instruction.outputs; ++i)
          output(instruction, i) = extend(whole >> (i * bits), {.bits = bits});
        break;
      }
      case timer:
        output(instruction) =
            std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
        break;
      case ld:
      case multimem_ld:
        load(instruction);
        accesses -= instruction.space == Space::param ? 0 : 1;
        break;
      case st:
      case multimem_st:
        store(instruction);
        --accesses;
        break;
      case atom:
        update(instruction);
        --accesses;
        break;
      case fence:
        await_stores(instruction.alias ? Semantics() : instruction.semantics);
        instruction.alias ? order.fence_aliases() : order.fence(instruction.semantics);
        break;
      case bra: {
        // A loop around a strong load is most likely a spin-wait, so yield to the other threads.
        const bool loops = operands[0].constant < next_;
        next_ = operands[0].constant;
        if (loops && std::exchange(has_polled_, false)) return State::polling;
        break;
      }
      case bar:
        has_polled_ = false;
        return State::at_barrier;
      case Opcode::exit:
        return State::exited;
      case trap:
        crash(instruction, "a trap");
      case nanosleep:
        has_polled_ = true;
        break;
      default:
        output(instruction) = evaluate(instruction, {read(operands[1]), read(operands[2]),
                                                     read(operands[3]), read(operands[4])});
    }
  }
  return State::ready;
}

bool Thread::vote() const { return read(block_->kernel.code[next_ - 1].operands[2]) != 0; }

void Thread::leave_barrier(bool any, bool all) {
  const Instruction& barrier = block_->kernel.code[next_ - 1];
  if (barrier.outputs != 0)
    output(barrier) = (barrier.combiner == Opcode::bit_or ? any : all) ? 1 : 0;
}

}  // namespace simulator::ptx
