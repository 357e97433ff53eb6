unisono_comm* comm = NULL;
if (unisono_connect(NULL, &comm) != UNISONO_OK ||
    unisono_all_reduce(comm, in, out, count, UNISONO_F32, UNISONO_SUM, NULL, NULL) != UNISONO_OK) {
  fprintf(stderr, "%s\n", unisono_last_error());
}
unisono_comm_destroy(comm);
