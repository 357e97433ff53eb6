// Finds an import's slots through the library's ELF relocations.
#include "os/imports.hpp"

#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <span>
#include <utility>

namespace unisono::internal {
namespace {

template <class T>
T* object_at(uintptr_t address) {
  return reinterpret_cast<T*>(address);  // NOLINT(performance-no-int-to-ptr)
}

struct LoadedLibrary {
  // The segment of this type that holds `address`, or null.
  const Elf64_Phdr* segment_with(uint32_t type, uintptr_t address) const {
    for (const Elf64_Phdr& segment : segments) {
      if (segment.p_type == type && address - (base + segment.p_vaddr) < segment.p_memsz)
        return &segment;
    }
    return nullptr;
  }

  // The value of an entry of the dynamic section, or 0.
  uintptr_t value_of(int64_t tag) const {
    for (const Elf64_Phdr& segment : segments) {
      if (segment.p_type != PT_DYNAMIC) continue;
      for (auto* entry = object_at<Elf64_Dyn>(base + segment.p_vaddr); entry->d_tag != DT_NULL;
           ++entry) {
        if (entry->d_tag == tag) return entry->d_un.d_val;
      }
    }
    return 0;
  }

  // Some dynamic linkers add the base to the dynamic section's addresses, and some do not.
  template <class T>
  const T* table(int64_t tag) const {
    const uintptr_t address = value_of(tag);
    return object_at<T>(address < base ? base + address : address);
  }

  bool overwrite(uintptr_t slot, const void* value) const {
    const uintptr_t page_bytes = getpagesize();
    const uintptr_t page = slot / page_bytes * page_bytes;
    if (mprotect(object_at<void>(page), page_bytes, PROT_READ | PROT_WRITE) != 0) return false;
    std::atomic_ref(*object_at<const void*>(slot)).store(value);
    // The dynamic linker made a page read-only if the RELRO segment reaches that page's end.
    if (segment_with(PT_GNU_RELRO, page + page_bytes - 1) != nullptr)
      mprotect(object_at<void>(page), page_bytes, PROT_READ);
    return true;
  }

  uintptr_t base = 0;
  std::span<const Elf64_Phdr> segments;
};

LoadedLibrary library_with(const void* address) {
  struct Search {
    uintptr_t address;
    LoadedLibrary found;
  } search{reinterpret_cast<uintptr_t>(address), {}};
  const auto visit = [](dl_phdr_info* info, size_t /*bytes*/, void* argument) {
    Search& wanted = *static_cast<Search*>(argument);
    const LoadedLibrary library{info->dlpi_addr, {info->dlpi_phdr, info->dlpi_phnum}};
    if (library.segment_with(PT_LOAD, wanted.address) == nullptr) return 0;
    wanted.found = library;
    return 1;
  };
  dl_iterate_phdr(visit, &search);
  return search.found;
}

}  // namespace

bool redirect_import(const void* inside, std::string_view name, const void* replacement) {
  const LoadedLibrary library = library_with(inside);
  const auto* symbols = library.table<Elf64_Sym>(DT_SYMTAB);
  const auto* names = library.table<char>(DT_STRTAB);
  bool is_done = false;
  // A library built with -fno-plt has its imports in the second table.
  for (const auto& [start, bytes] : {std::pair{DT_JMPREL, DT_PLTRELSZ}, {DT_RELA, DT_RELASZ}}) {
    for (const Elf64_Rela& relocation : std::span(library.table<Elf64_Rela>(start),
                                                  library.value_of(bytes) / sizeof(Elf64_Rela))) {
      if (name == names + symbols[ELF64_R_SYM(relocation.r_info)].st_name)
        is_done |= library.overwrite(library.base + relocation.r_offset, replacement);
    }
  }
  return is_done;
}

}  // namespace unisono::internal
