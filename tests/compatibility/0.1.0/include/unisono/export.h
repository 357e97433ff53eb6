#pragma once

/* Marks what libunisono.so exports. Everything else in it is hidden. */
#define UNISONO_API __attribute__((visibility("default")))
