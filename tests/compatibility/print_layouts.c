/* Prints the layouts of the C interface's structs, as the header that it is built with has them. */
#include <stdio.h>

#include <unisono/unisono.h>

#define PRINT_TYPE(type) printf(#type " %zu %zu\n", sizeof(type), _Alignof(type))
#define PRINT_FIELD(type, field) \
  printf(#field " %zu %zu\n", offsetof(type, field), sizeof(((type*)0)->field))

int main(void) {
  PRINT_TYPE(unisono_clique_id);
  PRINT_TYPE(unisono_transfer);
  PRINT_FIELD(unisono_transfer, is_send);
  PRINT_FIELD(unisono_transfer, data);
  PRINT_FIELD(unisono_transfer, count);
  PRINT_FIELD(unisono_transfer, dtype);
  PRINT_FIELD(unisono_transfer, peer);
  PRINT_FIELD(unisono_transfer, tag);
  PRINT_FIELD(unisono_transfer, sender);
}
