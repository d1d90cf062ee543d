/* Reads rows of collective,min_bytes,max_bytes,algorithm,protocol,channels,nNodes,nRanks[,numPipeOps[,regBuff]]. */
#define _GNU_SOURCE
#include "rules.h"

#include <errno.h>
#include <limits.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

enum { MOST_FILE_BYTES = 1 << 20, FEWEST_FIELDS = 8, MOST_FIELDS = 10 };

static const char *const COLLECTIVE_NAMES[COLLECTIVES] = {"broadcast", "reduce", "allgather", "reducescatter",
                                                          "allreduce"};
static const char *const ALGORITHM_NAMES[ALGORITHMS] = {"tree", "ring",      "collnet_direct", "collnet_chain",
                                                        "nvls", "nvls_tree", "pat"};
static const char *const PROTOCOL_NAMES[PROTOCOLS] = {"ll", "ll128", "simple"};

static int index_of(const char *word, const char *const names[], int count) {
  for (int i = 0; i < count; i++)
    if (strcasecmp(word, names[i]) == 0) return i;
  return -1;
}

static bool parse_bytes(const char *word, uint64_t *nbytes) {
  if (!*word || word[strspn(word, "0123456789")]) return false;
  errno = 0;
  *nbytes = strtoull(word, NULL, 10);
  return errno == 0;
}

static bool parse_count(const char *word, int most, int *count) {
  uint64_t value;
  *count = ANY;
  if (strcmp(word, "-1") == 0) return true;
  if (!parse_bytes(word, &value) || value > (uint64_t)most) return false;
  *count = (int)value;
  return true;
}

static char *trimmed(char *word) {
  static const char padding[] = " \t\"";
  word += strspn(word, padding);
  for (size_t length = strlen(word); length && strchr(padding, word[length - 1]);) word[--length] = '\0';
  return word;
}

/* Returns the number of fields, less the empty ones that spreadsheets leave at the end. */
static int split(char *row, char *fields[MOST_FIELDS]) {
  int count = 0;
  for (int i = 0; row; i++) {
    char *field = trimmed(strsep(&row, ","));
    if (i < MOST_FIELDS) fields[i] = field;
    if (*field) count = i + 1;
  }
  return count;
}

static bool append(struct rules *rules, struct rule rule) {
  if ((rules->count & (rules->count - 1)) == 0) { /* Full at 0, 1, 2, 4 and so on. */
    struct rule *items = realloc(rules->items, (rules->count ? 2 * rules->count : 1) * sizeof rule);
    if (!items) return false;
    rules->items = items;
  }
  rules->items[rules->count++] = rule;
  return true;
}

static const char *read_row(char *row, size_t ranks, size_t nodes, struct rules rules[COLLECTIVES]) {
  char *field[MOST_FIELDS];
  row[strcspn(row, "#")] = '\0';
  int count = split(row, field);
  if (count == 0) return NULL;
  if (count < FEWEST_FIELDS || count > MOST_FIELDS) return "expected 8 to 10 fields with commas between them";
  if (strncasecmp(field[0], "coll", 4) == 0) return NULL; /* The columns' titles. */

  struct rule rule = {.pipelined = ANY, .registered = ANY};
  int row_nodes, row_ranks, collective = index_of(field[0], COLLECTIVE_NAMES, COLLECTIVES);
  if (collective < 0) return "the collective must be broadcast, reduce, allgather, reducescatter or allreduce";
  if (!parse_bytes(field[1], &rule.min_bytes) || !parse_bytes(field[2], &rule.max_bytes))
    return "min_bytes and max_bytes must be plain digits, below 2^64";
  if (rule.min_bytes > rule.max_bytes) return "min_bytes is above max_bytes";
  if ((rule.arm.algorithm = index_of(field[3], ALGORITHM_NAMES, ALGORITHMS)) < 0)
    return "the algorithm must be tree, ring, collnet_direct, collnet_chain, nvls, nvls_tree or pat";
  if ((rule.arm.protocol = index_of(field[4], PROTOCOL_NAMES, PROTOCOLS)) < 0)
    return "the protocol must be ll, ll128 or simple";
  if (!parse_count(field[5], MOST_CHANNELS, &rule.arm.channels)) return "channels must be a whole number from -1 to 64";
  if (!parse_count(field[6], INT_MAX, &row_nodes) || !parse_count(field[7], INT_MAX, &row_ranks) ||
      (count > 8 && !parse_count(field[8], INT_MAX, &rule.pipelined)))
    return "nNodes, nRanks and numPipeOps must be whole numbers, or -1 for any";
  if (count > 9 && !parse_count(field[9], 1, &rule.registered)) return "regBuff must be 0, 1, or -1 for either";

  if ((row_nodes != ANY && (size_t)row_nodes != nodes) || (row_ranks != ANY && (size_t)row_ranks != ranks)) return NULL;
  return append(&rules[collective], rule) ? NULL : strerror(ENOMEM);
}

static const char *read_text(const char *path, char *text) {
  FILE *file = fopen(path, "rbe");
  if (!file) return strerror(errno);
  size_t length = fread(text, 1, MOST_FILE_BYTES + 1, file);
  int error = ferror(file) ? errno : 0;
  fclose(file);
  if (error) return strerror(error);
  if (length == 0) return "the file is empty"; /* As a failed copy to one node would leave it. */
  if (length > MOST_FILE_BYTES) return "the file is larger than 1 MiB";
  text[length] = '\0';
  return strlen(text) == length ? NULL : "the file is not UTF-8 text";
}

const char *read_rules(const char *path, size_t ranks, size_t nodes, struct rules rules[COLLECTIVES], int *line) {
  *line = 0;
  char *text = malloc(MOST_FILE_BYTES + 1);
  if (!text) return strerror(ENOMEM);
  const char *problem = read_text(path, text);
  char *row = !problem && strncmp(text, "\xEF\xBB\xBF", 3) == 0 ? text + 3 : text;
  while (!problem && *row) {
    char *end = row + strcspn(row, "\r\n");
    char *next = end + (end[0] == '\r' && end[1] == '\n' ? 2 : end[0] != '\0');
    *end = '\0';
    ++*line;
    problem = read_row(row, ranks, nodes, rules);
    row = next;
  }
  free(text);
  return problem;
}
