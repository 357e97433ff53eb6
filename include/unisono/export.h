#pragma once

/* Marks what libunisono.so exports. Everything else in it is hidden.

   The C++ interface is in the inline namespace `abi3`, which is part of every symbol's name. A
   release renames it if it changes what programs have compiled in, such as a struct's layout or an
   inline function. An older binary then stops at an undefined symbol, and does not misbehave. */
#define UNISONO_API __attribute__((visibility("default")))
