/* The part of NCCL's tuner interface, version 5, that the plugin uses. A test compares it with NCCL's headers. */
#ifndef DYNAMICCL_TUNER_ABI_H
#define DYNAMICCL_TUNER_ABI_H

#include <stddef.h>
#include <stdint.h>

enum { RESULT_SUCCESS = 0, RESULT_INVALID_USAGE = 5 };
enum { LEVEL_WARN = 2, LEVEL_INFO = 3 };
enum { SUBSYSTEM_TUNING = 0x40 };

enum { BROADCAST, REDUCE, ALL_GATHER, REDUCE_SCATTER, ALL_REDUCE, COLLECTIVES };
enum { TREE, RING, COLLNET_DIRECT, COLLNET_CHAIN, NVLS, NVLS_TREE, PAT, ALGORITHMS };
enum { LL, LL128, SIMPLE, PROTOCOLS };

/* NCCL's MAXCHANNELS. It keeps a tuner's count in eight signed bits, so a larger one could turn negative. */
enum { MOST_CHANNELS = 64 };

typedef void (*logger_fn)(int level, unsigned long subsystems, const char *file, int line, const char *format, ...);

struct tuner_v5 {
  const char *name;
  int (*init)(void **context, uint64_t communicator, size_t ranks, size_t nodes, logger_fn log,
              void *nvlink_domains, void *cost_constants);
  /* NCCL types `costs` as float**, but passes one flat array, a row for each algorithm. */
  int (*choose)(void *context, int collective, size_t nbytes, int pipelined, float *costs, int algorithms,
                int protocols, int registered, int *channels);
  int (*finalize)(void *context);
};

#endif
