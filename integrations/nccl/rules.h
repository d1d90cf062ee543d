/* Fixed choices from a CSV file, for jobs that have no Python to decide for them. */
#ifndef DYNAMICCL_RULES_H
#define DYNAMICCL_RULES_H

#include "tuner_abi.h"

enum { ANY = -1 };

struct arm {
  int algorithm, protocol, channels;
};

struct rule {
  uint64_t min_bytes, max_bytes;
  int pipelined, registered;
  struct arm arm;
};

/* One collective's rules, in the file's order. */
struct rules {
  struct rule *items;
  size_t count;
};

/* Keeps the rules that fit a communicator of this shape. Returns NULL, or what is wrong and on which line
 * (0 for the whole file). The caller frees each `items` in either case. */
const char *read_rules(const char *path, size_t ranks, size_t nodes, struct rules rules[COLLECTIVES], int *line);

#endif
