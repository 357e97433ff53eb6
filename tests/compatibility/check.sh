#!/usr/bin/env bash
# check.sh BUILD PART [ARGUMENTS...]: runs one of the `check_` functions below.
# shellcheck source=scripts/lib/mpi.sh
source "$(realpath "$(dirname "$0")/../../scripts/lib/mpi.sh")"
# shellcheck source=tests/scripts/common.sh
source "$(realpath "$(dirname "$0")/../scripts/common.sh")"

here=$source_folder/tests/compatibility
old=$here/0.1.0
cc=("${CC:-cc}" -std=c11 -Wall -Wextra -Werror)
cxx=("${CXX:-c++}" -std=c++20 -Wall -Wextra -Werror -pthread)
today=(-I "$source_folder/include" -L "$build/lib" "-Wl,-rpath,$build/lib" -lunisono)

# link_as_released OBJECT PROGRAM LINKER...: links against a stub of the released library, with its
# SONAME and the symbols that the object uses. The program then looks for those in today's.
link_as_released() {
  local symbol
  mkdir -p stub
  for symbol in $(nm --undefined-only --format=just-symbols "$1" | grep unisono); do
    if [[ $symbol == _ZT* ]]; then echo "char ${symbol}[64];"; else echo "void $symbol(void) {}"; fi
  done >stub/stub.c
  "${cc[@]}" -shared -fPIC -Wl,-soname,libunisono.so.0 stub/stub.c -o stub/libunisono.so
  "${@:3}" "$1" -L stub -lunisono -Wl,-rpath,"$build/lib" -o "$2"
}

check_unchanged() {
  cd "$old" || exit 1
  sha256sum --check --quiet SHA256SUMS || fail 'the copy of 0.1.0 has been edited'
}

# example NAME RANKS PATTERN
example() {
  "${cxx[@]}" "$old/examples/$1.cc" "${today[@]}" -o "$1"
  expect 0 "$3" "$unisono" run -n "$2" "./$1"
}

check_examples() {
  example hello 4 'sum of 4 ranks: 10'
  example threads 1 'end in 6: 200'
  example overlap 4 'mean gradient: 1.5'
  example ring 4 'heard from rank 2'
  example mismatch 4 'rank 2 passed 1022 elements, ranks 0, 1 and 3 passed 1024'
  example tensor_parallel 4 '4 ranks match the unsharded layer'
  example halo 4 '4 strips match the whole plate'
  example mesh 2 '4 devices hold the right product'
  "${cc[@]}" "$old/examples/in_c.c" "${today[@]}" -o in_c
  expect 0 'pi is 3.14159' "$unisono" run -n 4 ./in_c
}

check_docs() {
  "${cxx[@]}" "$old/docs/readme-1.cc" "${today[@]}" -o readme
  expect 0 '^$' "$unisono" run -n 2 ./readme
  head -n -1 "$old/docs/runtimes-1.cc" >clique-once.inc
  tail -n 1 "$old/docs/runtimes-1.cc" >clique-on-each-device.inc
  "${cxx[@]}" -I . "$here/run_docs.cc" "${today[@]}" -o docs
  expect 0 '^right$' ./docs
  "${cc[@]}" "$here/run_docs.c" "${today[@]}" -o c_docs
  expect 0 '^3.3$' "$unisono" run -n 2 ./c_docs
}

# check_gpu_docs SIMULATED_DRIVER CUDA_HEADERS
check_gpu_docs() {
  sed '/On each device/,$d' "$old/docs/gpu-kernels-1.cc" >plan-once.inc
  sed -n '/On each device/,$p' "$old/docs/gpu-kernels-1.cc" >plan-on-each-device.inc
  "${cxx[@]}" -I . -isystem "$2" "$here/run_gpu_docs.cc" "$1" "${today[@]}" -o docs
  export LD_LIBRARY_PATH=${1%/*}
  expect 0 '^3.3$' "$unisono" run -n 2 ./docs communicator
  expect 0 '^10.10.10.10$' ./docs plan
}

check_c_binary() {
  "${cc[@]}" -I "$old/include" -c "$old/examples/in_c.c"
  link_as_released in_c.o in_c "${cc[@]}"
  expect 0 'pi is 3.14159' "$unisono" run -n 4 ./in_c

  # That example uses a few functions. The rest must still be exported, with the same types.
  local header=$old/include/unisono/unisono.h functions
  functions=$(grep -oP '^UNISONO_API .*?\K\bunisono_\w+(?=\()' "$header")
  {
    echo '#include <unisono/unisono.h>'
    awk '/^(UNISONO_API|typedef [^{]*$)/ { inside = 1 } inside; /;/ { inside = 0 }' "$header"
    grep -oP 'UNISONO_\w+ = -?\d+' "$header" | sed -E 's/(.*) = (.*)/_Static_assert(\1 == \2, "\1");/'
    echo 'void (*functions[])(void) = {'
    awk '{ print "(void (*)(void))" $0 "," }' <<<"$functions"
    echo '}; int main(void) {}'
  } >declarations.c
  "${cc[@]}" declarations.c "${today[@]}" -o declarations

  "${cc[@]}" -I "$old/include" "$here/print_layouts.c" -o old_layouts
  "${cc[@]}" -I "$source_folder/include" "$here/print_layouts.c" -o layouts
  expect 0 "^$(./old_layouts)\$" ./layouts
}

check_cxx_binary() {
  "${cxx[@]}" -I "$old/include" -c "$old/examples/hello.cc"
  link_as_released hello.o hello "${cxx[@]}"
  expect 127 'undefined symbol: _Z[A-Z]+7unisono' ./hello

  # So does any other: no symbol has a name that 0.1.0 could have had.
  nm -DC --defined-only --format=just-symbols "$build/lib/libunisono.so" | grep -v '^unisono_' >symbols
  expect 1 '^$' grep -vE '^([a-z ]+ for )?unisono::(cuda::)?abi[0-9]+::' symbols
}

check_mpi() {
  command -v mpicxx >/dev/null || skip 'no MPI is installed'
  export OMPI_MCA_rmaps_base_oversubscribe=1 PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe
  mpi_compile mpicxx "$old/examples/with_mpi.cc" "$build" with_mpi
  expect 0 'bf16 sum over 2 ranks: 3' mpi_run mpiexec -n 4 ./with_mpi

  mpicxx -std=c++20 -DOMPI_SKIP_MPICXX -DMPICH_SKIP_MPICXX -I "$old/include" -c "$old/examples/with_mpi.cc"
  link_as_released with_mpi.o old_with_mpi mpicxx
  expect 127 'undefined symbol: _Z[A-Z]+7unisono' mpi_run mpiexec -n 1 ./old_with_mpi
}

"check_${2:?name a part}" "${@:3}"
