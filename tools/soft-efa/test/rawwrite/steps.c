#include <poll.h>
#include <unistd.h>

#include "steps.h"

void fill(struct rail *rail, unsigned salt)
{
	for (size_t i = 0; i < PAGES * PAGE / 4; i++)
		((uint32_t *)rail->memory)[i] = i * 2654435761u + salt;
}

bool holds(struct rail *rail, unsigned page, size_t length, unsigned salt)
{
	for (size_t i = page * PAGE / 4; i < (page * PAGE + length) / 4; i++)
		if (((uint32_t *)rail->memory)[i] != (uint32_t)(i * 2654435761u + salt))
			return false;
	return true;
}

void post_recv(struct rail *rail, size_t length)
{
	TRY(fi_recv(rail->ep, rail->memory, length, fi_mr_desc(rail->mr), FI_ADDR_UNSPEC, take_context(rail)));
}

void post_send(struct rail *rail, size_t length)
{
	TRY(fi_send(rail->ep, rail->memory, length, fi_mr_desc(rail->mr), rail->peer, take_context(rail)));
}

struct fi_cq_err_entry write_once(struct rail *rail)
{
	TRY(post_write(rail, 0, PAGE, 0, 0));
	return wait_any(rail);
}

/* Returns when one of the first rails' queues has an entry, without polling them meanwhile. */
void sleep_on_queues(unsigned rail_count)
{
	struct pollfd channels[MAX_RAILS];

	for (unsigned r = 0; r < rail_count; r++) {
		channels[r] = (struct pollfd){.events = POLLIN};
		TRY(fi_control(&rails[r].cq->fid, FI_GETWAIT, &channels[r].fd));
		if (fi_trywait(rails[r].fabric, &(struct fid *){&rails[r].cq->fid}, 1))
			return;
	}
	REQUIRE(poll(channels, rail_count, 10000) > 0);
}

/* Gets the efa fabric's handshake out of the way. */
void open_and_warm(unsigned count)
{
	REQUIRE(open_rails(count) == count);
	for (unsigned i = 0; i < count && !is_target; i++)
		REQUIRE(!write_once(&rails[i]).err);
	rendezvous();
}

void expect_error(struct fi_cq_err_entry entry, int vendor_error, const char *cause)
{
	printf("    %s: err %d (%s), prov_errno %d\n", cause, entry.err, fi_strerror(entry.err), entry.prov_errno);
	REQUIRE(entry.err && entry.prov_errno == vendor_error);
}

void move_messages(struct rail *rail)
{
	static const size_t lengths[] = {4, 32, 1000, 8928, PAGES * PAGE};

	for (unsigned i = 0; i < (is_direct() ? 4 : 5); i++) {
		fill(rail, is_target ? 0 : i + 1);
		(is_target ? post_recv : post_send)(rail, lengths[i]);
		struct fi_cq_err_entry entry = wait_ok(rail);
		REQUIRE(!is_target || (entry.len == lengths[i] && holds(rail, 0, lengths[i], i + 1)));
		rendezvous();
	}
}

/* Returns how many completions overtook an earlier one. */
unsigned move_pages(struct rail *rail, bool with_imm, unsigned salt)
{
	uint64_t flags = with_imm ? FI_REMOTE_CQ_DATA : FI_DELIVERY_COMPLETE, seen = 0, previous = 0;
	unsigned overtakes = 0;

	fill(rail, is_target ? 0 : salt);
	for (unsigned page = 0; page < PAGES && is_target && with_imm && options.imm_consumes_recv; page++)
		post_recv(rail, 4);
	rendezvous();
	for (unsigned page = 0; page < PAGES && !is_target; page++)
		TRY(post_write(rail, page, PAGE, flags | (page % 16 < 15 ? FI_MORE : 0), 0xabcd0000 + page));
	for (unsigned i = 0; i < PAGES && (with_imm || !is_target); i++) {
		struct fi_cq_err_entry entry = wait_ok(rail);
		uint64_t order = is_target ? entry.data : (uintptr_t)entry.op_context;
		unsigned page = entry.data - 0xabcd0000;

		overtakes += order < previous;
		previous = order;
		if (!is_target)
			continue;
		REQUIRE(entry.flags & FI_REMOTE_CQ_DATA && entry.len == PAGE && page < PAGES && !(seen >> page & 1));
		REQUIRE(holds(rail, page, PAGE, salt));
		seen |= 1ull << page;
	}
	rendezvous();
	REQUIRE(holds(rail, 0, PAGES * PAGE, salt));
	return overtakes;
}

void read_back(struct rail *rail)
{
	fill(rail, is_target ? 99 : 0);
	rendezvous();
	if (is_target)
		return;
	TRY(fi_read(rail->ep, rail->memory, PAGES * PAGE, fi_mr_desc(rail->mr), rail->peer, rail->remote.base,
		    rail->remote.key, take_context(rail)));
	wait_ok(rail);
	REQUIRE(holds(rail, 0, PAGES * PAGE, 99));
}

/* Counts this process's own host too. */
unsigned mapped_hosts(void)
{
	FILE *maps = fopen("/proc/self/maps", "r");
	unsigned count = 0;
	char line[512];

	REQUIRE(maps);
	while (fgets(line, sizeof(line), maps))
		count += strstr(line, "/memfd:soft-efa-") != NULL;
	fclose(maps);
	return count;
}

void forget_peer(struct rail *rail)
{
	TRY(fi_av_remove(rail->av, &rail->peer, 1, 0));
}

/* Named after the initiator, so that checks which run at once do not meet. */
void join_machine(void)
{
	char text[32];

	snprintf(text, sizeof(text), "rawwrite %d", is_target ? getppid() : getpid());
	setenv("SOFT_EFA_MACHINE", text, 1);
}
