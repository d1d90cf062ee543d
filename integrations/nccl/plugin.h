/* What the plugin exports to Python. dynamiccl/nccl/plugin.py mirrors it. */
#ifndef DYNAMICCL_PLUGIN_H
#define DYNAMICCL_PLUGIN_H

#include "tuner_abi.h"

#define EXPORT __attribute__((visibility("default")))

/* The last question that NCCL asked on this thread between `dynamiccl_begin` and `dynamiccl_end`. */
struct offer {
  uint64_t communicator;
  uint64_t nbytes;
  int32_t collective;
  int32_t ranks;
  int32_t nodes;
  int32_t applied;
  float costs[ALGORITHMS * PROTOCOLS]; /* As NCCL gave them, before any was forced. */
};

/* Starts to record on this thread, and forces an arm on calls that match the first three arguments.
 * A negative algorithm forces nothing. Returns 0 if memory ran out, and then has no effect. */
EXPORT int dynamiccl_begin(uint64_t communicator, int collective, uint64_t nbytes, int algorithm, int protocol,
                           int channels);

/* Clears this thread's decision. Returns NULL if NCCL asked nothing; the offer lasts until the next begin. */
EXPORT const struct offer *dynamiccl_end(void);

/* How many live communicators of this process use the plugin. */
EXPORT int dynamiccl_communicators(void);

#endif
