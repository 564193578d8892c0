/* Checks that go by the clock. */
#include <unistd.h>

#include "steps.h"

void check_slow_registration(void)
{
	struct fid_mr *mr;

	setenv("SOFT_EFA_REGISTER_MS_PER_GIB", "2560", 1); /* 10 ms for a rail's 4 MiB */
	open_rails(1);
	uint64_t start = now_ns();
	TRY(fi_mr_reg(first->domain, first->memory, PAGES * PAGE, FI_WRITE, 0, 0, 0, &mr, NULL));
	REQUIRE(now_ns() - start >= 10000000);
	TRY(fi_close(&mr->fid));
}

/* A write with immediate data may be a message, so the null wire moves small ones, and no others. */
void check_null_wire(void)
{
	enum { MESSAGE = 2 * PAGE };

	setenv("SOFT_EFA_NULL_WIRE", "1", 1);
	open_and_warm(1);
	fill(first, is_target ? 0 : 7);
	rendezvous();
	if (!is_target) {
		TRY(post_write(first, 0, MESSAGE, FI_REMOTE_CQ_DATA, 0));
		TRY(post_write(first, 4, MESSAGE + 4, FI_REMOTE_CQ_DATA, 0));
		TRY(post_write(first, 8, 64, 0, 0));
	}
	for (unsigned i = 0; i < (is_target ? 2 : 3); i++)
		wait_ok(first);
	rendezvous();
	REQUIRE(holds(first, 0, MESSAGE, 7) && (!is_target || holds(first, 2, 8 * PAGE, 0)));
}

static double measure_gbps(struct rail *rail, unsigned writes)
{
	uint64_t start = now_ns();

	for (unsigned i = 0; i < writes; i++)
		TRY(post_write(rail, 0, PAGES * PAGE, 0, 0));
	for (unsigned i = 0; i < writes; i++)
		wait_ok(rail);
	return 8.0 * writes * PAGES * PAGE / (now_ns() - start);
}

void check_pacing(void)
{
	setenv("SOFT_EFA_NULL_WIRE", "1", 1);
	setenv("SOFT_EFA_GBPS", "100", 1);
	setenv("SOFT_EFA_LATENCY_US", "10", 1);
	if (is_target)
		setenv("SOFT_EFA_SLOW", "1:10", 1);
	open_and_warm(2);
	if (is_target)
		return;
	double normal = measure_gbps(first, 600), slow = measure_gbps(&rails[1], 60);
	printf("    %.1f Gbps, and %.2f Gbps to a slow NIC\n", normal, slow);
	REQUIRE(normal > 70 && normal <= 100 && slow > 7 && slow <= 10);
}

void check_op_rate(void)
{
	enum { WRITES = 4000 };

	setenv("SOFT_EFA_NULL_WIRE", "1", 1);
	if (is_target)
		setenv("SOFT_EFA_MOPS", "0.02", 1);
	open_and_warm(1);
	if (is_target)
		return;
	uint64_t start = now_ns();
	for (unsigned i = 0; i < WRITES; i++)
		TRY(post_write(first, 0, 64, 0, 0));
	for (unsigned i = 0; i < WRITES; i++)
		wait_ok(first);
	double mops = 1e3 * WRITES / (now_ns() - start);
	printf("    %.4f million writes a second\n", mops);
	REQUIRE(mops > 0.014 && mops <= 0.02);
}

/* The initiator writes to itself, and only its neighbour has asked for a slow NIC. */
void check_shared_rate(void)
{
	size_t size = sizeof(first->remote.address);

	join_machine();
	setenv("SOFT_EFA_NULL_WIRE", "1", 1);
	if (is_target)
		setenv("SOFT_EFA_GBPS", "10", 1);
	open_rails(1);
	if (is_target)
		return;
	TRY(fi_getname(&first->ep->fid, first->remote.address, &size));
	REQUIRE(fi_av_insert(first->av, first->remote.address, 1, &first->peer, 0, NULL) == 1);
	first->remote.base = (uintptr_t)first->memory;
	first->remote.key = fi_mr_key(first->mr);
	REQUIRE(measure_gbps(first, 60) <= 10);
}

enum { COMMAND_NS = 5000000 };

#define EXPECT_COMMANDS(count, call)                                                             \
	do {                                                                                     \
		uint64_t start = now_ns(), before = counter(0, "commands");                      \
		call;                                                                            \
		REQUIRE(counter(0, "commands") - before >= count);                               \
		REQUIRE(now_ns() - start >= (counter(0, "commands") - before) * COMMAND_NS);     \
	} while (0)

void check_commands(void)
{
	struct fid_cq *cq;

	setenv("SOFT_EFA_COMMAND_US", "5000", 1);
	open_rails(1);
	EXPECT_COMMANDS(1, TRY(fi_close(&first->ep->fid)));
	EXPECT_COMMANDS(4, open_endpoint(first));
	EXPECT_COMMANDS(1, TRY(fi_close(&first->mr->fid)));
	EXPECT_COMMANDS(1, register_rail(first));
	EXPECT_COMMANDS(1, forget_peer(first));
	EXPECT_COMMANDS(1, introduce(first));
	EXPECT_COMMANDS(1, TRY(fi_cq_open(first->domain, &(struct fi_cq_attr){0}, &cq, NULL)));
	EXPECT_COMMANDS(1, TRY(fi_close(&cq->fid)));
}

/*
 * The device's thread naps for an eighth of its idle time, and here that is 10 ms. On the direct path a
 * doorbell waits for the initiator's nap, so that one is short. On the verbs path a delayed operation must not.
 */
void check_interrupts(void)
{
	enum { ROUNDS = 21, IDLE_US = 80000, PROMPT_NS = 1000000 };
	const char *direct_path = getenv("FI_EFA_USE_DATA_PATH_DIRECT");
	bool rings_doorbells = !is_target && !(direct_path && !strcmp(direct_path, "0"));
	struct fi_cq_err_entry entry;
	unsigned prompt = 0;

	setenv("SOFT_EFA_NAP_US", rings_doorbells ? "20" : "1000000", 1);
	setenv("SOFT_EFA_LATENCY_US", "10", 1);
	options.can_sleep = true;
	open_rails(1);
	for (unsigned round = 0; round < ROUNDS; round++) {
		if (!is_target) {
			usleep(IDLE_US + round * 997);
			board->posted[0] = now_ns();
			TRY(post_write(first, 0, 64, FI_REMOTE_CQ_DATA, round));
		}
		do
			sleep_on_queues(1);
		while (!try_wait(first, &entry, 0));
		prompt += now_ns() - board->posted[0] < PROMPT_NS;
	}
	printf("    the %s woke within 1 ms in %u of %u rounds\n", is_target ? "target" : "initiator", prompt, ROUNDS);
	REQUIRE(prompt > ROUNDS / 2);
}
