/* NCCL's tuner: applies the decision that Python has made for this thread, and reports what NCCL offered.
 *
 * A decision belongs to a thread and lasts for one collective. Whatever NCCL plans elsewhere or later (a
 * non-blocking communicator, a group that is still open) finds none, and keeps NCCL's choice. */
#include "plugin.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#include "rules.h"

struct communicator {
  uint64_t id;
  int ranks, nodes;
  struct rules rules[COLLECTIVES];
};

struct slot {
  bool open, asked;
  uint64_t communicator, nbytes;
  int collective;
  struct arm arm;
  struct offer offer;
};

static atomic_int live_communicators;

/* Not _Thread_local: in a library loaded by dlopen, a thread's first use of that allocates and may lock. */
static pthread_key_t slot_key;
static bool has_slot_key;

__attribute__((constructor)) static void create_slot_key(void) {
  has_slot_key = pthread_key_create(&slot_key, free) == 0;
}

static struct slot *this_slot(void) { return has_slot_key ? pthread_getspecific(slot_key) : NULL; }

int dynamiccl_begin(uint64_t communicator, int collective, uint64_t nbytes, int algorithm, int protocol, int channels) {
  struct slot *slot = this_slot();
  if (!slot && (!has_slot_key || !(slot = malloc(sizeof *slot)) || pthread_setspecific(slot_key, slot) != 0)) {
    free(slot);
    return 0;
  }
  slot->open = true;
  slot->asked = false;
  slot->communicator = communicator;
  slot->collective = collective;
  slot->nbytes = nbytes;
  slot->arm = (struct arm){algorithm, protocol, channels};
  return 1;
}

const struct offer *dynamiccl_end(void) {
  struct slot *slot = this_slot();
  if (!slot || !slot->open) return NULL;
  slot->open = false;
  return slot->asked ? &slot->offer : NULL;
}

int dynamiccl_communicators(void) { return live_communicators; }

static bool force(struct arm arm, float *costs, int *channels) {
  if ((unsigned)arm.algorithm >= ALGORITHMS || (unsigned)arm.protocol >= PROTOCOLS) return false;
  float *cost = &costs[arm.algorithm * PROTOCOLS + arm.protocol];
  /* Unavailable is any negative cost: for fp8, NCCL multiplies its -1 by 1024. */
  if (!(*cost >= 0)) return false;
  *cost = 0;
  /* NCCL lowers a count to the channels it has, except on CollNet's path, which NVLS takes across nodes. */
  bool lowered = arm.algorithm != COLLNET_DIRECT && arm.algorithm != COLLNET_CHAIN && arm.algorithm != NVLS;
  if (lowered && arm.channels > 0) *channels = arm.channels < MOST_CHANNELS ? arm.channels : MOST_CHANNELS;
  return true;
}

static int choose(void *context, int collective, size_t nbytes, int pipelined, float *costs, int algorithms,
                  int protocols, int registered, int *channels) {
  const struct communicator *communicator = context;
  /* A later NCCL may add algorithms after the known ones. More protocols would move every cell. */
  if (!communicator || (unsigned)collective >= COLLECTIVES || algorithms < ALGORITHMS || protocols != PROTOCOLS)
    return RESULT_SUCCESS;

  struct slot *slot = this_slot();
  if (slot && slot->open) {
    struct offer *offer = &slot->offer;
    slot->asked = true;
    offer->communicator = communicator->id;
    offer->nbytes = nbytes;
    offer->collective = collective;
    offer->ranks = communicator->ranks;
    offer->nodes = communicator->nodes;
    memcpy(offer->costs, costs, sizeof offer->costs);
    offer->applied = slot->communicator == communicator->id && slot->collective == collective &&
                     slot->nbytes == nbytes && force(slot->arm, costs, channels);
    if (offer->applied) return RESULT_SUCCESS;
  }

  const struct rules *rules = &communicator->rules[collective];
  for (size_t i = 0; i < rules->count; i++) {
    const struct rule *rule = &rules->items[i];
    if (nbytes <= rule->max_bytes && nbytes >= rule->min_bytes &&
        (rule->pipelined == ANY || rule->pipelined == pipelined) &&
        (rule->registered == ANY || rule->registered == registered) && force(rule->arm, costs, channels))
      break;
  }
  return RESULT_SUCCESS;
}

static int finalize(void *context) {
  struct communicator *communicator = context;
  if (communicator) {
    for (int i = 0; i < COLLECTIVES; i++) free(communicator->rules[i].items);
    free(communicator);
    live_communicators--;
  }
  return RESULT_SUCCESS;
}

static int init(void **context, uint64_t id, size_t ranks, size_t nodes, logger_fn log, void *nvlink_domains,
                void *cost_constants) {
  (void)nvlink_domains, (void)cost_constants;
  struct communicator *communicator = *context = calloc(1, sizeof *communicator);
  if (communicator) {
    *communicator = (struct communicator){.id = id, .ranks = (int)ranks, .nodes = (int)nodes};
    live_communicators++;
  }
  const char *path = getenv("NCCL_TUNER_CONFIG_FILE");
  if (!path || !*path) return RESULT_SUCCESS;

  int line = 0;
  const char *problem = communicator ? read_rules(path, ranks, nodes, communicator->rules, &line) : "out of memory";
  if (problem) {
    /* To go on without the file would leave this rank choosing differently from the ranks that have it. */
    if (log && line) log(LEVEL_WARN, SUBSYSTEM_TUNING, __FILE__, __LINE__, "dynamiccl: %s:%d: %s", path, line, problem);
    if (log && !line) log(LEVEL_WARN, SUBSYSTEM_TUNING, __FILE__, __LINE__, "dynamiccl: %s: %s", path, problem);
    finalize(communicator);
    *context = NULL;
    return RESULT_INVALID_USAGE;
  }
  size_t count = 0;
  for (int i = 0; i < COLLECTIVES; i++) count += communicator->rules[i].count;
  if (log)
    log(LEVEL_INFO, SUBSYSTEM_TUNING, __FILE__, __LINE__, "dynamiccl: %zu rules of %s fit %zu ranks on %zu nodes", count,
        path, ranks, nodes);
  return RESULT_SUCCESS;
}

EXPORT const struct tuner_v5 ncclTunerPlugin_v5 = {"dynamiccl", init, choose, finalize};
