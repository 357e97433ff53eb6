// The part of the PMIx standard's ABI that we use. It is the same in OpenPMIx 3 to 6. Declaring it
// here lets every build work under mpirun: many installations of Open MPI have no PMIx headers.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace unisono::internal::pmix {

constexpr int kSuccess = 0;
constexpr int kUnreachable = -25;
constexpr int kNotFound = -46;

constexpr uint16_t kString = 3;
constexpr uint16_t kUint32 = 14;

constexpr uint32_t kWholeJob = UINT32_MAX - 1;  // PMIX_RANK_WILDCARD

constexpr const char* kJobSize = "pmix.job.size";
constexpr const char* kLocalSize = "pmix.local.size";
constexpr const char* kNodeList = "pmix.nlist";

using Key = std::array<char, 512>;

struct Proc {
  std::array<char, 256> job;
  uint32_t rank;
};

struct Value {
  uint16_t type;
  union {
    std::array<uint64_t, 3> largest;
    char* string;
    uint32_t uint32;
  };
};

struct Info {
  Key key;
  uint32_t flags;
  Value value;
};

struct Published {  // pmix_pdata_t
  Proc publisher;
  Key key;
  Value value;
};

struct Functions {
  const char* (*get_version)();
  const char* (*error_string)(int status);
  int (*init)(Proc* self, Info* options, size_t count);
  int (*finalize)(const Info* options, size_t count);
  int (*get)(const Proc* owner, const char* key, const Info* options, size_t count, Value** value);
  int (*publish)(const Info* entries, size_t count);
  int (*unpublish)(char** keys, const Info* options, size_t count);
  int (*lookup)(Published* entries, size_t entry_count, const Info* options, size_t count);
};

}  // namespace unisono::internal::pmix
