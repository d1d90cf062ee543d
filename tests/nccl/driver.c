/* Plays NCCL for the sanitizers: several threads share communicators while each changes its own decisions.
 * Prints one digest of every choice, which is the same in every process. */
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "plugin.h"

#define CHECK(condition) \
  if (!(condition)) fprintf(stderr, "line %d: %s\n", __LINE__, #condition), exit(1)

enum { THREADS = 4, CALLS = 20000, CELLS = ALGORITHMS * PROTOCOLS, SHARED_ID = 7 };

static const struct tuner_v5 *tuner;
static __typeof__(dynamiccl_begin) *begin;
static __typeof__(dynamiccl_end) *end;
static void *shared;

static int available(int cell) { return cell % 4 != 1; }

/* The cell that NCCL would run: the first of the cheapest. */
static int ask(void *context, size_t nbytes, int *channels) {
  float *costs = malloc(CELLS * sizeof *costs); /* On the heap, where a stray write is caught. */
  for (int i = 0; i < CELLS; i++) costs[i] = available(i) ? 100 - i : -1;
  *channels = 0;
  CHECK(tuner->choose(context, ALL_REDUCE, nbytes, 1, costs, ALGORITHMS, PROTOCOLS, 0, channels) == RESULT_SUCCESS);
  int best = CELLS - 1;
  for (int i = 0; i < CELLS; i++) {
    CHECK(available(i) || costs[i] == -1);
    if (costs[i] >= 0 && costs[i] < costs[best]) best = i;
  }
  free(costs);
  return best;
}

static void *rank_thread(void *argument) {
  uint64_t *digest = argument, id = *digest;
  unsigned seed = id;
  void *own = NULL;
  for (int call = 0, channels; call < CALLS; call++) {
    if (call % 1000 == 0) {
      tuner->finalize(own);
      CHECK(tuner->init(&own, id, 4, 1, NULL, NULL, NULL) == RESULT_SUCCESS);
    }
    int algorithm = rand_r(&seed) % 9 - 1, protocol = rand_r(&seed) % 5 - 1, cell = algorithm * PROTOCOLS + protocol;
    int valid = algorithm >= 0 && algorithm < ALGORITHMS && protocol >= 0 && protocol < PROTOCOLS && available(cell);
    CHECK(begin(id, ALL_REDUCE, 4096, algorithm, protocol, rand_r(&seed) % 300 - 20));
    CHECK(ask(shared, 4096, &channels) == CELLS - 1 && channels == 0);
    int chosen = ask(own, 4096, &channels);
    const struct offer *offer = end();
    CHECK(chosen == (valid ? cell : CELLS - 1) && channels >= 0 && channels <= MOST_CHANNELS);
    CHECK(offer && offer->communicator == id && offer->applied == valid);
    *digest = *digest * 1000003 + chosen * 100 + channels;
    CHECK(ask(own, 4096, &channels) == CELLS - 1 && channels == 0);
    *digest = *digest * 1000003 + ask(shared, call % 100, &channels);
  }
  tuner->finalize(own);
  return NULL;
}

int main(int argc, char **argv) {
  void *library = dlopen(argv[argc - 1], RTLD_NOW);
  CHECK(library);
  tuner = dlsym(library, "ncclTunerPlugin_v5");
  begin = dlsym(library, "dynamiccl_begin");
  end = dlsym(library, "dynamiccl_end");
  if (tuner->init(&shared, SHARED_ID, 4, 1, NULL, NULL, NULL) != RESULT_SUCCESS) return puts("refused"), 0;

  pthread_t threads[THREADS];
  uint64_t digests[THREADS];
  for (int i = 0; i < THREADS; i++) {
    digests[i] = SHARED_ID + 1 + i;
    CHECK(pthread_create(&threads[i], NULL, rank_thread, &digests[i]) == 0);
  }
  for (int i = 0; i < THREADS; i++) {
    pthread_join(threads[i], NULL);
    printf("%016llx", (unsigned long long)digests[i]);
  }
  return tuner->finalize(shared);
}
