/* On the null wire: a write to each of many targets, until the last of them has read its immediate data. */
#include <sched.h>
#include <unistd.h>

#include "bench.h"

enum { MAX_PEERS = 63, NICS = 4, WRITES_PER_PEER = 2, ISOLATED_PEERS = 2, ROUNDS = 23, QUIET_US = 2000 };

static struct {
	struct target process;
	struct card remote[NICS];
	fi_addr_t peer[NICS];
} targets[MAX_PEERS];

static unsigned peer_count, first_timed;
static size_t write_bytes;
static cpu_set_t allowed;

/* Keeps this process to some of the CPUs that it started with. */
static void confine(unsigned from, unsigned to)
{
	unsigned cpus[CPU_SETSIZE], count = 0;
	cpu_set_t set;

	for (unsigned cpu = 0; cpu < CPU_SETSIZE; cpu++)
		if (CPU_ISSET(cpu, &allowed))
			cpus[count++] = cpu;
	CPU_ZERO(&set);
	for (unsigned nth = from; nth < to; nth++)
		CPU_SET(cpus[nth % count], &set);
	REQUIRE(!sched_setaffinity(0, sizeof(set), &set));
}

static unsigned reap_all(void)
{
	unsigned count = 0;

	for (unsigned r = 0; r < NICS; r++)
		count += reap(&rails[r]);
	return count;
}

/* A target that has cores of its own polls, and the others sleep. */
static void serve(unsigned nth, bool isolates)
{
	unsigned from_last = peer_count - 1 - nth;
	bool polls = isolates && from_last < ISOLATED_PEERS;

	if (isolates)
		confine(polls ? 4 + 3 * from_last : 10, polls ? 7 + 3 * from_last : 16);
	REQUIRE(open_rails(NICS) == NICS);
	for (unsigned round = 0; round < ROUNDS; round++) {
		uint64_t asked, arrived = 0;

		exchange(&arrived, &asked, sizeof(asked));
		for (unsigned count = 0; (count += reap_all()) < WRITES_PER_PEER;)
			if (!polls)
				sleep_on_queues(NICS);
		arrived = now_ns();
		exchange(&arrived, &asked, sizeof(asked));
	}
}

/* Returns the latest time of arrival that a timed target gives. */
static uint64_t ask_targets(void)
{
	uint64_t latest = 0, arrived;

	for (unsigned nth = 0; nth < peer_count; nth++) {
		swap_target(&targets[nth].process);
		exchange(&latest, &arrived, sizeof(arrived));
		swap_target(&targets[nth].process);
		latest = nth >= first_timed && arrived > latest ? arrived : latest;
	}
	return latest;
}

static double time_scatter(void)
{
	ask_targets();
	usleep(QUIET_US);
	uint64_t start = now_ns();
	for (unsigned write = 0; write < peer_count * WRITES_PER_PEER; write++) {
		unsigned nth = write / WRITES_PER_PEER, r = write % NICS;

		rails[r].peer = targets[nth].peer[r];
		rails[r].remote = targets[nth].remote[r];
		TRY(post_write(&rails[r], 0, write_bytes, FI_REMOTE_CQ_DATA, 0));
	}
	for (unsigned count = 0; count < peer_count * WRITES_PER_PEER;)
		count += reap_all();
	/* Asking for the times would take CPU from the targets that are still waiting. */
	usleep(5 * QUIET_US);
	return ask_targets() - start;
}

/* It places the processes as the scenario `scatter` of fanrail does. */
void run_scatter(unsigned peers, size_t bytes, bool isolates)
{
	REQUIRE(peers >= ISOLATED_PEERS && peers <= MAX_PEERS && bytes <= PAGES * PAGE);
	REQUIRE(!sched_getaffinity(0, sizeof(allowed), &allowed));
	peer_count = peers;
	first_timed = isolates ? peers - ISOLATED_PEERS : 0;
	write_bytes = bytes / WRITES_PER_PEER;
	options.can_sleep = true;
	setenv("SOFT_EFA_NULL_WIRE", "1", 1);
	/* Otherwise the initiator's thread would copy the payloads, which carry immediate data. */
	setenv("SOFT_EFA_MESSAGE_KIB", "8", 1);
	for (unsigned nth = 0; nth < peers; nth++) {
		split();
		if (is_target) {
			serve(nth, isolates);
			return;
		}
		swap_target(&targets[nth].process);
	}
	if (isolates)
		confine(0, 4);
	options.can_sleep = false;
	for (unsigned nth = 0; nth < peers; nth++) {
		swap_target(&targets[nth].process);
		if (nth) {
			for (unsigned r = 0; r < NICS; r++)
				introduce(&rails[r]);
			rendezvous();
		} else {
			REQUIRE(open_rails(NICS) == NICS);
		}
		swap_target(&targets[nth].process);
		for (unsigned r = 0; r < NICS; r++) {
			targets[nth].peer[r] = rails[r].peer;
			targets[nth].remote[r] = rails[r].remote;
		}
	}
	printf("%-10s peers %u bytes %zu  median ns from the first post to the last", options.fabric, peers, bytes);
	report("arrival", time_scatter, ROUNDS);
	putchar('\n');
}
