#pragma once

/* Marks what libunisono.so exports. Everything else in it is hidden. */
/* Marks a struct whose layout has changed since 0.1.0. It changes the symbols that take one, so a
   program with the old layout compiled in fails to load, and does not misbehave. */
#define UNISONO_LAYOUT_2 __attribute__((abi_tag("v2")))

#define UNISONO_API __attribute__((visibility("default")))
