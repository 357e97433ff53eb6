/* Runs the C in 0.1.0's docs, and prints its result. */
#include <stdio.h>

#include <unisono/unisono.h>

int main(void) {
  const float in[] = {1.5F};
  float out[] = {0};
  const size_t count = 1;
#include "0.1.0/docs/c-1.c"
  printf("%g\n", out[0]);
}
