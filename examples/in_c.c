/* The C interface: pi, as the integral of 4 / (1 + x^2), with each rank taking a share.
 * Run it with: unisono run -n 4 ./in_c */
#include <stdio.h>
#include <stdlib.h>

#include <unisono/unisono.h>

static void check(unisono_status status) {
  if (status == UNISONO_OK) return;
  fprintf(stderr, "%s: %s\n", unisono_status_name(status), unisono_last_error());
  exit(EXIT_FAILURE);
}

int main(void) {
  unisono_comm* comm = NULL;
  check(unisono_connect(NULL, &comm));
  const int rank = unisono_rank(comm);
  const int size = unisono_size(comm);

  int32_t strips = rank == 0 ? 100000 : 0;
  check(unisono_broadcast(comm, &strips, &strips, 1, UNISONO_I32, 0, NULL, NULL));

  double area = 0;
  for (int32_t strip = rank; strip < strips; strip += size) {
    const double x = (strip + 0.5) / strips;
    area += 4 / (1 + (x * x)) / strips;
  }

  /* Asking for a future makes the call async. */
  unisono_future* future = NULL;
  check(unisono_all_reduce(comm, &area, &area, 1, UNISONO_F64, UNISONO_SUM, NULL, &future));
  check(unisono_future_wait(future));
  unisono_future_destroy(future);

  if (rank == 0) printf("pi is %.9f\n", area);
  unisono_comm_destroy(comm);
  return EXIT_SUCCESS;
}
