/* Prints the plugin's median nanoseconds per call, with the reset of the cost table included. */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "plugin.h"

enum { ROUNDS = 21, CALLS = 200000, CELLS = ALGORITHMS * PROTOCOLS, NBYTES = 1 << 27 };

static int ascending(const void *a, const void *b) { return (*(double *)a > *(double *)b) - (*(double *)a < *(double *)b); }

static void report(const char *name, const struct tuner_v5 *tuner, void *context, int expected_channels) {
  float offered[CELLS], costs[CELLS];
  double nanoseconds[ROUNDS];
  int channels = 0;
  for (int i = 0; i < CELLS; i++) offered[i] = 10 + i;
  for (int round = 0; round < ROUNDS; round++) {
    struct timespec start, stop;
    clock_gettime(CLOCK_MONOTONIC, &start);
    for (int call = 0; call < CALLS; call++) {
      memcpy(costs, offered, sizeof costs);
      tuner->choose(context, ALL_REDUCE, NBYTES, 1, costs, ALGORITHMS, PROTOCOLS, 0, &channels);
    }
    clock_gettime(CLOCK_MONOTONIC, &stop);
    nanoseconds[round] = ((stop.tv_sec - start.tv_sec) * 1e9 + (stop.tv_nsec - start.tv_nsec)) / CALLS;
  }
  if (channels != expected_channels) fprintf(stderr, "%s: the plugin took another path\n", name), exit(1);
  qsort(nanoseconds, ROUNDS, sizeof *nanoseconds, ascending);
  printf("%-36s %7.1f ns\n", name, nanoseconds[ROUNDS / 2]);
}

int main(int argc, char **argv) {
  void *library = argc == 3 ? dlopen(argv[1], RTLD_NOW) : NULL, *plain, *with_rules;
  if (!library) return fputs("usage: nccl_call PLUGIN RULES\n", stderr), 2;
  const struct tuner_v5 *tuner = dlsym(library, "ncclTunerPlugin_v5");
  __typeof__(dynamiccl_begin) *begin = dlsym(library, "dynamiccl_begin");
  unsetenv("NCCL_TUNER_CONFIG_FILE");
  tuner->init(&plain, 1, 4, 1, NULL, NULL, NULL);
  setenv("NCCL_TUNER_CONFIG_FILE", argv[2], 1);
  tuner->init(&with_rules, 2, 4, 1, NULL, NULL, NULL);

  report("no decision", tuner, plain, 0);
  report("tuner file, last of 28 rows", tuner, with_rules, 4);
  begin(1, ALL_REDUCE, NBYTES, TREE, SIMPLE, 8);
  report("decision applied, offer recorded", tuner, plain, 8);
  return 0;
}
