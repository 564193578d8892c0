// What the fragments in docs/c.md and docs/cpp.md take as given, so that scripts/test-c.sh can compile them.

#include <inttypes.h>
#include <stdio.h>

#ifdef __cplusplus
#include <fanrail.hpp>

using namespace std::chrono_literals;

extern fanrail::Engine engine;
extern fanrail::Peer a, b;
extern fanrail::Region tokens;
extern fanrail::RemoteRegion at_a, at_b;
extern fanrail::Layout for_a, for_b;
#else
#include <fanrail.h>

extern void *stream;
extern const fanrail_metrics_t *metrics;
extern uint64_t id;
#endif
