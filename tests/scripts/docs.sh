#!/usr/bin/env bash
# The C and C++ in the docs compiles, the README's program runs, links lead somewhere, and the
# names in running text exist.
# shellcheck source=tests/scripts/common.sh
source "$(dirname "$0")/common.sh"

python3 "$source_folder/tests/scripts/check_docs.py" || fail "the docs name what does not exist"

# blocks LANGUAGE FILES...: each fragment as a function of its own.
blocks() {
  awk -v fence="\`\`\`$1" '
    $0 == fence { print "void fragment" ++count "(void) {\n#line " FNR + 1 " \"" FILENAME "\""; inside = 1; next }
    inside && /^```/ { print "}"; inside = 0 }
    inside' "${@:2}"
}

blocks cpp "$source_folder"/docs/*.md >fragments.cc
"${CXX:-c++}" -std=c++20 -fsyntax-only -I "$source_folder/include" -include "$source_folder/tests/docs_prelude.hpp" fragments.cc
{
  printf '#include <stdio.h>\n#include <unisono/unisono.h>\nfloat *in, *out;\nsize_t count;\n'
  blocks c "$source_folder"/docs/*.md
} >fragments.c
for file in fragments.cc fragments.c; do
  grep -q '^#line' "$file" || fail "the docs gave no code for $file"
done
"${CC:-cc}" -std=c11 -Werror -fsyntax-only -I "$source_folder/include" fragments.c

blocks cpp "$source_folder/README.md" | sed '1d;$d' >readme.cc
"${CXX:-c++}" -std=c++20 -I "$source_folder/include" readme.cc -L "$build/lib" -Wl,-rpath,"$build/lib" -lunisono -o readme
expect 0 '' "$unisono" run -n 2 ./readme
