// Parses PTX text into Kernels. The parser assumes that ptxas would accept the text.
#include <algorithm>
#include <cctype>
#include <cstdlib>
#include <set>
#include <stdexcept>
#include <unordered_map>

#include "program.hpp"

namespace simulator::ptx {
namespace {

using std::string_view;
template <class T>
using Table = std::unordered_map<string_view, T>;
using enum Opcode;

[[noreturn]] void refuse(string_view what, string_view text) {
  throw std::runtime_error("unknown " + std::string(what) + " '" + std::string(text) + "'");
}

// clang-format off
const Table<Opcode> kOpcodes = {
    {"mov", mov}, {"add", add}, {"sub", sub}, {"mul", mul}, {"mad", mad}, {"fma", mad},
    {"div", Opcode::div}, {"rem", rem}, {"min", min}, {"max", max}, {"neg", neg},
    {"abs", Opcode::abs}, {"and", bit_and}, {"or", bit_or}, {"xor", bit_xor}, {"not", bit_not},
    {"shl", shl}, {"shr", shr}, {"shf", shf}, {"bfe", bfe}, {"bfi", bfi}, {"prmt", prmt},
    {"popc", popc}, {"clz", clz}, {"setp", setp}, {"selp", selp}, {"cvt", cvt}, {"cvta", cvta},
    {"ld", ld}, {"st", st}, {"atom", atom}, {"red", atom}, {"multimem.ld_reduce", multimem_ld},
    {"multimem.st", multimem_st}, {"fence", fence}, {"membar", fence}, {"bar", bar},
    {"barrier", bar}, {"bra", bra}, {"ret", Opcode::exit}, {"exit", Opcode::exit}, {"trap", trap},
    {"nanosleep", nanosleep}};

const Table<Opcode> kCombiners = {
    {"add", add}, {"min", min}, {"max", max}, {"and", bit_and}, {"or", bit_or}, {"xor", bit_xor},
    {"exch", exch}, {"cas", cas}};

constexpr auto kUnsigned = Type::unsigned_int;
constexpr auto kSigned = Type::signed_int;
const Table<Type> kTypes = {
    {"pred", {kUnsigned, 1}},
    {"b8", {kUnsigned, 8}}, {"b16", {kUnsigned, 16}}, {"b32", {kUnsigned, 32}}, {"b64", {kUnsigned, 64}},
    {"u8", {kUnsigned, 8}}, {"u16", {kUnsigned, 16}}, {"u32", {kUnsigned, 32}}, {"u64", {kUnsigned, 64}},
    {"s8", {kSigned, 8}}, {"s16", {kSigned, 16}}, {"s32", {kSigned, 32}}, {"s64", {kSigned, 64}},
    {"f16", {Type::ieee_float, 16}}, {"f32", {Type::ieee_float, 32}}, {"f64", {Type::ieee_float, 64}},
    {"bf16", {Type::brain_float, 16}},
    {"f16x2", {Type::ieee_float, 32, true}}, {"bf16x2", {Type::brain_float, 32, true}}};

const Table<int> kRelations = {
    {"eq", kEqual}, {"ne", kLess | kGreater}, {"lt", kLess}, {"le", kLess | kEqual},
    {"gt", kGreater}, {"ge", kGreater | kEqual}, {"num", kLess | kEqual | kGreater},
    {"nan", kUnordered}};

const Table<Operand> kSpecialRegisters = {
    {"_", {kDiscard}}, {"%tid.x", {kThread}}, {"%ctaid.x", {kBlock}}, {"%ntid.x", {kThreads}},
    {"%nctaid.x", {kBlocks}}, {"%laneid", {kLane}}, {"%tid.y", {}}, {"%tid.z", {}},
    {"%ctaid.y", {}}, {"%ctaid.z", {}}, {"%ntid.y", {kOne}}, {"%ntid.z", {kOne}},
    {"%nctaid.y", {kOne}}, {"%nctaid.z", {kOne}}};

// Modifiers that change nothing that the interpreter models.
const Table<bool> kIgnored = {
    {"global", true}, {"weak", true}, {"nc", true}, {"uni", true}, {"sync", true}, {"rn", true},
    {"aligned", true}, {"lo", true}, {"l", true}, {"wrap", true}, {"proxy", true}, {"red", true}};
// clang-format on

bool apply_semantics(string_view word, Semantics& semantics) {
  if (word == "cta") return semantics.scope = Scope::block, true;
  if (word == "gpu" || word == "gl") return semantics.scope = Scope::device, true;
  if (word == "sys") return semantics.scope = Scope::system, true;
  if (word == "volatile") return semantics = {true, false, false, Scope::system}, true;
  const bool both = word == "acq_rel" || word == "sc";
  if (!both && word != "relaxed" && word != "acquire" && word != "release") return false;
  return semantics = {true, both || word == "acquire", both || word == "release"}, true;
}

bool apply_modifier(string_view word, Instruction& to) {
  if (const auto type = kTypes.find(word); type != kTypes.end())
    return (to.type.bits == 0 ? to.type : to.source_type) = type->second, true;
  if (to.opcode == setp) {
    const bool unordered = word.size() == 3 && word.back() == 'u';
    const auto relation = kRelations.find(unordered ? word.substr(0, 2) : word);
    if (relation == kRelations.end()) return false;
    return to.relation = relation->second | (unordered ? kUnordered : 0), true;
  }
  if (const auto combiner = kCombiners.find(word); combiner != kCombiners.end())
    return to.combiner = combiner->second, true;
  if (word == "v2" || word == "v4") return to.vector = word[1] - '0', true;
  if (word == "param") return to.space = Space::param, true;
  if (word == "shared") return to.space = Space::shared, true;
  if (word == "hi") return to.high = true;
  if (word == "wide" || word == "acc::f32") return to.wide = true;
  if (word == "r" || word == "to") return to.reverse = true;
  if (word == "clamp") return to.clamps = true;
  if (word == "rzi") return to.truncates = true;
  if (word == "alias") return to.alias = true;
  return kIgnored.contains(word) || apply_semantics(word, to.semantics);
}

Instruction decode(string_view mnemonic) {
  size_t dot = mnemonic.find('.', mnemonic.starts_with("multimem.") ? sizeof("multimem") : 0);
  const auto opcode = kOpcodes.find(mnemonic.substr(0, dot));
  if (opcode == kOpcodes.end()) refuse("opcode", mnemonic);
  Instruction result;
  result.opcode = opcode->second;
  if (result.opcode == fence) result.semantics = {true, true, true};
  if (result.opcode == atom) result.semantics.strong = true;
  if (result.opcode == multimem_ld || result.opcode == multimem_st)
    result.semantics = {.strong = true, .scope = Scope::system};
  while (dot != string_view::npos) {
    const size_t start = dot + 1;
    dot = mnemonic.find('.', start);
    if (!apply_modifier(mnemonic.substr(start, dot - start), result)) refuse("opcode", mnemonic);
  }
  if (result.type.paired && result.opcode != multimem_ld) refuse("opcode", mnemonic);
  return result;
}

uint64_t number(string_view text) {
  const std::string copy(text);
  const bool is_float = copy.size() > 2 && copy[0] == '0' && std::isalpha(copy[1]) != 0 &&
                        std::tolower(copy[1]) != 'x';
  return std::strtoull(copy.c_str() + (is_float ? 2 : 0), nullptr, is_float ? 16 : 0);
}

// Registers that live only within one run of straight-line code share storage. That leaves a tenth
// as many, which matters with thousands of threads.
void share_registers(Kernel& kernel, const std::set<size_t>& labels) {
  constexpr int kUnseen = -1;
  constexpr int kShared = -2;
  std::vector<int> run_of(kernel.registers, kUnseen);
  int run = 0;
  for (size_t at = 0; at < kernel.code.size(); ++at) {
    const Instruction& instruction = kernel.code[at];
    run += static_cast<int>(labels.count(at));
    const auto note = [&](uint32_t reg, bool defines) {
      run_of[reg] = run_of[reg] == run || (run_of[reg] == kUnseen && defines) ? run : kShared;
    };
    note(instruction.guard, false);
    for (int i = instruction.operand_count; i-- > 0;)
      note(instruction.operands[i].reg, i < instruction.outputs && instruction.guard == kOne);
  }

  std::vector<uint32_t> place(kernel.registers);
  uint32_t lasting = 0;
  for (uint32_t reg = 0; reg < place.size(); ++reg) {
    if (reg < kFirstFree) run_of[reg] = kShared;
    if (run_of[reg] == kShared) place[reg] = lasting++;
  }
  std::vector<uint32_t> used(run + 1, lasting);
  for (uint32_t reg = 0; reg < place.size(); ++reg) {
    if (run_of[reg] >= 0) place[reg] = used[run_of[reg]]++;
  }
  kernel.registers = std::ranges::max(used);
  for (Instruction& instruction : kernel.code) {
    instruction.guard = place[instruction.guard];
    for (Operand& operand : instruction.operands) operand.reg = place[operand.reg];
  }
}

class Parser {
 public:
  explicit Parser(string_view text) : rest_(text) {}

  std::map<std::string, Kernel> module() {
    std::map<std::string, Kernel> kernels;
    for (string_view word = next(); !word.empty(); word = next()) {
      if (word == ".version" || word == ".target" || word == ".address_size") {
        next();
      } else if (word == ".shared") {
        shared_variable();
      } else if (word == ".entry") {
        entry();
        kernels[kernel_.name] = std::move(kernel_);
      } else if (word != ".visible" && word != ".extern") {
        refuse("directive", word);
      }
    }
    return kernels;
  }

 private:
  struct Variable {
    string_view name;
    size_t alignment = 1;
    size_t bytes = 0;  // 0 for dynamic shared memory
  };

  static bool is_in_word(char c) {
    return std::isalnum(static_cast<unsigned char>(c)) != 0 || c == '_' || c == '.' || c == '%' ||
           c == '$' || c == '-';
  }

  // Returns the next token: a word, or one character of punctuation. Empty at the end of the text.
  string_view next() {
    while (!rest_.empty() && (rest_[0] <= ' ' || rest_.starts_with("//")))
      rest_.remove_prefix(rest_[0] <= ' ' ? 1 : std::min(rest_.find('\n'), rest_.size()));
    size_t length = 0;
    while (length < rest_.size()) {
      if (is_in_word(rest_[length])) {
        ++length;
      } else if (rest_.substr(length).starts_with("::")) {
        length += 2;
      } else {
        break;
      }
    }
    const string_view word = rest_.substr(0, std::max<size_t>(length, 1));
    rest_.remove_prefix(word.size());
    return word;
  }

  string_view required() {
    const string_view word = next();
    if (word.empty()) throw std::runtime_error("the text ends inside a kernel");
    return word;
  }

  bool accept(string_view wanted) {
    const string_view before = rest_;
    if (next() == wanted) return true;
    return rest_ = before, false;
  }

  Variable variable() {
    Variable result;
    for (result.name = required(); result.name[0] == '.'; result.name = required()) {
      const auto type = kTypes.find(result.name.substr(1));
      if (type != kTypes.end()) result.bytes = type->second.bits / 8;
      if (result.name == ".align") result.alignment = number(next());
    }
    result.alignment = std::max(result.alignment, result.bytes);
    if (!accept("[")) return result;
    result.bytes *= accept("]") ? 0 : number(next());
    accept("]");
    return result;
  }

  static size_t align(size_t offset, size_t alignment) {
    return (offset + alignment - 1) / alignment * alignment;
  }

  // Dynamic shared memory starts at 0, so static variables go below that. Addresses wrap at 32
  // bits.
  void shared_variable() {
    const Variable shared = variable();
    if (shared.bytes != 0) shared_bytes_ = align(shared_bytes_ + shared.bytes, 16);
    scopes_.back()[shared.name] = {kZero, shared.bytes != 0 ? -shared_bytes_ : 0};
    accept(";");
  }

  void entry() {
    kernel_ = {};
    kernel_.name = required();
    scopes_.emplace_back();
    size_t end = 0;
    for (string_view word = required(); word != "{"; word = required()) {
      if (word != ".param") continue;
      const Variable parameter = variable();
      end = align(end, parameter.alignment);
      scopes_.back()[parameter.name] = {kParameters, end};
      kernel_.parameters.emplace_back(end, parameter.bytes);
      end += parameter.bytes;
    }
    labels_.clear();
    branches_.clear();
    while (scopes_.size() > 1) statement(required());
    kernel_.code.push_back(decode("exit"));
    kernel_.static_shared_bytes = shared_bytes_;

    std::set<size_t> targets;
    for (const auto& [at, label] : branches_) {
      if (!labels_.contains(label)) refuse("label", label);
      targets.insert(kernel_.code[at].operands[0].constant = labels_[label]);
    }
    share_registers(kernel_, targets);
  }

  void statement(string_view word) {
    if (word == "{") return void(scopes_.emplace_back());
    if (word == "}") return scopes_.pop_back();
    if (word == ".reg") return registers();
    if (word == ".shared") return shared_variable();
    if (word == ".pragma") return rest_.remove_prefix(rest_.find(';') + 1);
    if (word[0] == '.') refuse("directive", word);
    if (accept(":")) return void(labels_[word] = kernel_.code.size());
    instruction(word);
  }

  // A name such as %r<9> declares a family of registers, each of which gets its storage at first
  // use.
  void registers() {
    required();
    do {
      const string_view name = required();
      if (accept("<")) {
        families_.insert(name);
        required();
        required();
      } else {
        scopes_.back()[name] = {kernel_.registers++};
      }
    } while (required() == ",");
  }

  Operand operand(string_view word) {
    if (word[0] == '-' || std::isdigit(word[0]) != 0) return {kZero, number(word)};
    for (size_t scope = scopes_.size(); scope-- > 0;) {
      if (const auto known = scopes_[scope].find(word); known != scopes_[scope].end())
        return known->second;
    }
    if (!families_.contains(word.substr(0, word.find_last_not_of("0123456789") + 1)))
      refuse("operand", word);
    return scopes_[1][word] = {kernel_.registers++};
  }

  void instruction(string_view word) {
    const auto start = word.begin();
    const bool guarded = word == "@";
    const bool negated = guarded && accept("!");
    const uint32_t guard = guarded ? operand(required()).reg : kOne;
    const string_view mnemonic = guarded ? required() : word;
    const auto [known, is_new] = decoded_.try_emplace(mnemonic);
    if (is_new) known->second = decode(mnemonic);
    Instruction& result = kernel_.code.emplace_back(known->second);
    result.guard = guard;
    result.guard_negated = negated;

    if (mnemonic.starts_with("red.")) result.operands[result.operand_count++] = {kDiscard};
    for (word = required(); word != ";"; word = required()) {
      if (word == "," || word == "[" || word == "]" || word == "}") continue;
      if (word == "+") {
        result.operands.at(result.operand_count - 1).constant += number(required());
      } else if (word == "{") {
        if (result.opcode == mov) result.opcode = result.operand_count == 0 ? unpack : pack;
      } else if (word == "%globaltimer") {
        result.opcode = timer;
      } else if (result.opcode == bra) {
        branches_.emplace_back(kernel_.code.size() - 1, word);
      } else {
        result.operands.at(result.operand_count++) = operand(word);
      }
    }
    result.text = {start, word.begin()};
    result.outputs = count_outputs(result);
    if (result.opcode == bar && result.operand_count != (result.outputs == 0 ? 1 : 3))
      refuse("barrier of a part of a block", result.text);
  }

  static uint8_t count_outputs(const Instruction& instruction) {
    const Opcode opcode = instruction.opcode;
    if (opcode == ld || opcode == multimem_ld) return instruction.vector;
    if (opcode == unpack) return instruction.operand_count - 1;
    if (opcode == bar) return instruction.combiner != mov ? 1 : 0;
    return opcode < ld || opcode == atom ? 1 : 0;
  }

  string_view rest_;
  Kernel kernel_;
  std::vector<Table<Operand>> scopes_{kSpecialRegisters};
  std::set<string_view> families_;
  Table<size_t> labels_;
  Table<Instruction> decoded_;
  std::vector<std::pair<size_t, string_view>> branches_;
  size_t shared_bytes_ = 0;
};

}  // namespace

std::map<std::string, Kernel> parse(string_view text) { return Parser(text).module(); }

}  // namespace simulator::ptx
