#!/usr/bin/env bash
# Installs, moves the install, and builds an example against it, with CMake and with pkg-config.
# shellcheck source=tests/scripts/common.sh
source "$(dirname "$0")/common.sh"

cmake --install "$build" --prefix "$work/first" >/dev/null
mv first prefix
cp "$source_folder/examples/hello.cc" "$source_folder/tests/consumer/CMakeLists.txt" .

cmake -S . -B out -DCMAKE_PREFIX_PATH="$work/prefix" >/dev/null
cmake --build out >/dev/null
expect 0 'sum of 3 ranks: 6' prefix/bin/unisono run -n 3 out/hello

library=$(find "$work/prefix" -name libunisono.so)
read -ra flags < <(PKG_CONFIG_PATH=${library%/*}/pkgconfig pkg-config --cflags --libs unisono)
"${CXX:-c++}" -std=c++20 -Wall -Wextra -Werror hello.cc "${flags[@]}" -o hello
expect 0 'sum of 1 ranks: 1' env LD_LIBRARY_PATH="${library%/*}" ./hello

"${CC:-cc}" -std=c11 -pedantic-errors -Wall -Wextra -Werror "$source_folder/examples/in_c.c" "${flags[@]}" -o in_c
expect 0 'pi is 3.14159' env LD_LIBRARY_PATH="${library%/*}" prefix/bin/unisono run -n 3 ./in_c

exported=$(nm -DC --defined-only "$library" | cut -d ' ' -f 3-)
grep -qx unisono_all_reduce <<<"$exported" || fail 'the exported symbols could not be listed'
foreign=$(grep -vE '^((typeinfo|typeinfo name|vtable) for )?unisono(::|_)' <<<"$exported" || true)
[[ -z $foreign ]] || fail "the library exports $foreign"
! grep -E '(^| )unisono::internal' <<<"$exported" || fail 'it exports private names'
