// PTX, parsed into the form that the interpreter runs.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace simulator::ptx {

enum class Opcode : uint8_t {
  // clang-format off
  // These compute one register from others. `exch` and `cas` occur only inside atom and red.
  mov, add, sub, mul, mad, div, rem, min, max, neg, abs, bit_and, bit_or, bit_xor, bit_not,
  shl, shr, shf, bfe, bfi, prmt, popc, clz, setp, selp, cvt, cvta, exch, cas,
  // The rest are run by Thread, not by evaluate(). `pack` and `unpack` are mov with a vector
  // operand.
  pack, unpack, timer, ld, st, atom, multimem_ld, multimem_st, fence, bar, bra, exit, trap, nanosleep
  // clang-format on
};

struct Type {
  enum Kind : uint8_t { unsigned_int, signed_int, ieee_float, brain_float };

  bool is_float() const { return kind >= ieee_float; }

  Kind kind = unsigned_int;
  uint8_t bits = 0;
  bool paired = false;  // two 16-bit floats in one register
};

enum class Space : uint8_t { generic, param, shared };
enum class Scope : uint8_t { block, device, system };

// How an access or a fence takes part in the memory model.
struct Semantics {
  bool strong = false;
  bool acquires = false;
  bool releases = false;
  Scope scope = Scope::device;
};

// The outcomes of a comparison for which a setp holds.
enum Relation : uint8_t { kLess = 1, kEqual = 2, kGreater = 4, kUnordered = 8 };

// Registers that the interpreter sets before a thread starts.
enum Register : uint32_t {
  // clang-format off
  kZero, kOne, kDiscard, kParameters, kThread, kLane, kBlock, kThreads, kBlocks, kFirstFree
  // clang-format on
};

// Where a block's shared memory appears among generic addresses.
inline constexpr uint64_t kSharedWindow = uint64_t{1} << 60;

// An operand's value is the register's value plus the constant.
struct Operand {
  uint32_t reg = kZero;
  uint64_t constant = 0;
};

struct Instruction {
  Opcode opcode = Opcode::mov;
  Opcode combiner = Opcode::mov;  // of an atom, a multimem_ld or a bar.red
  Type type;
  Type source_type;  // of a cvt
  Space space = Space::generic;
  Semantics semantics;
  uint8_t relation = 0;
  uint8_t vector = 1;
  bool high = false;       // .hi
  bool wide = false;       // .wide, or .acc::f32
  bool reverse = false;    // shf.r, or cvta.to
  bool clamps = false;     // shf.clamp
  bool truncates = false;  // cvt.rzi
  bool alias = false;      // fence.proxy.alias
  bool guard_negated = false;
  uint32_t guard = kOne;
  uint8_t outputs = 0;  // how many leading operands the instruction writes
  uint8_t operand_count = 0;
  std::array<Operand, 6> operands;
  std::string_view text;
};

struct Kernel {
  std::string name;
  std::vector<Instruction> code;
  std::vector<std::pair<size_t, size_t>> parameters;  // the offset and the size of each
  uint32_t registers = kFirstFree;
  uint32_t static_shared_bytes = 0;
};

// The kernels by name. They point into `text`. Throws std::runtime_error for whatever the
// interpreter could not run, such as an unknown opcode or modifier.
std::map<std::string, Kernel> parse(std::string_view text);

// The result of an opcode up to `cas`, on the operands after the first.
uint64_t evaluate(const Instruction& instruction, const std::array<uint64_t, 4>& inputs);

// The result of a multimem.ld_reduce, given one element from each device of the multicast object.
uint64_t reduce(const Instruction& instruction, const std::vector<uint64_t>& elements);

// The low bits of `value`, extended as their type says.
inline uint64_t extend(uint64_t value, Type type) {
  const int spare = 64 - type.bits;
  return type.kind == Type::signed_int ? static_cast<int64_t>(value << spare) >> spare
                                       : value << spare >> spare;
}

}  // namespace simulator::ptx
