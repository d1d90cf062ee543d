// Compiles only if our declarations agree with NCCL's own headers.
#include <cstddef>
#include <type_traits>

#include "nccl_tuner.h"
#include "tuner_abi.h"

#define SAME(ours, theirs) static_assert((long)(ours) == (long)(theirs), #ours)

SAME(RESULT_SUCCESS, ncclSuccess); SAME(RESULT_INVALID_USAGE, ncclInvalidUsage);
SAME(LEVEL_WARN, NCCL_LOG_WARN); SAME(LEVEL_INFO, NCCL_LOG_INFO); SAME(SUBSYSTEM_TUNING, NCCL_TUNING);
SAME(BROADCAST, ncclFuncBroadcast); SAME(REDUCE, ncclFuncReduce); SAME(ALL_GATHER, ncclFuncAllGather);
SAME(REDUCE_SCATTER, ncclFuncReduceScatter); SAME(ALL_REDUCE, ncclFuncAllReduce); SAME(COLLECTIVES, NCCL_NUM_FUNCTIONS);
SAME(TREE, NCCL_ALGO_TREE); SAME(RING, NCCL_ALGO_RING); SAME(COLLNET_DIRECT, NCCL_ALGO_COLLNET_DIRECT);
SAME(COLLNET_CHAIN, NCCL_ALGO_COLLNET_CHAIN); SAME(NVLS, NCCL_ALGO_NVLS); SAME(NVLS_TREE, NCCL_ALGO_NVLS_TREE);
SAME(PAT, NCCL_ALGO_PAT); SAME(ALGORITHMS, NCCL_NUM_ALGORITHMS);
SAME(LL, NCCL_PROTO_LL); SAME(LL128, NCCL_PROTO_LL128); SAME(SIMPLE, NCCL_PROTO_SIMPLE);
SAME(PROTOCOLS, NCCL_NUM_PROTOCOLS); SAME(MOST_CHANNELS, MAXCHANNELS);

// What the calling convention sees: every pointer alike, and an enum as an int.
template <class T>
using Passed = std::conditional_t<std::is_pointer_v<T>, void *,
                                  std::conditional_t<std::is_enum_v<T> && sizeof(T) == sizeof(int), int, T>>;
template <class T> struct Shape { using type = T; };
template <class R, class... A> struct Shape<R (*)(A...)> { using type = Passed<R>(Passed<A>...); };
template <class R, class... A> struct Shape<R (*)(A..., ...)> { using type = Passed<R>(Passed<A>..., ...); };

#define SAME_SHAPE(ours, theirs) static_assert(std::is_same_v<Shape<ours>::type, Shape<theirs>::type>, #ours)
#define SAME_MEMBER(ours, theirs)                                   \
  SAME(offsetof(tuner_v5, ours), offsetof(ncclTuner_v5_t, theirs)); \
  SAME_SHAPE(decltype(tuner_v5::ours), decltype(ncclTuner_v5_t::theirs))

SAME(sizeof(tuner_v5), sizeof(ncclTuner_v5_t));
SAME_MEMBER(name, name);
SAME_MEMBER(init, init);
SAME_MEMBER(choose, getCollInfo);
SAME_MEMBER(finalize, finalize);
SAME_SHAPE(logger_fn, ncclDebugLogger_t);
