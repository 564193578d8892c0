/* Steps that many checks take. */
#pragma once

#include "rawwrite.h"

enum { INVALID_LKEY = 5, BAD_ADDRESS = 7, ABORTED = 8, BAD_DEST_QP = 9, REMOTE_LENGTH = 11,
       UNRESPONSIVE = 13, UNKNOWN_PEER = 14, UNREACHABLE = 15, FEATURE_MISMATCH = 18 };

static struct rail *const first = rails;

void join_machine(void);
void fill(struct rail *, unsigned salt);
bool holds(struct rail *, unsigned page, size_t length, unsigned salt);
void post_recv(struct rail *, size_t length);
void post_send(struct rail *, size_t length);
struct fi_cq_err_entry write_once(struct rail *);
void sleep_on_queues(unsigned rail_count);
void open_and_warm(unsigned count);
void expect_error(struct fi_cq_err_entry entry, int vendor_error, const char *cause);
void move_messages(struct rail *);
unsigned move_pages(struct rail *, bool with_imm, unsigned salt);
void read_back(struct rail *);
unsigned mapped_hosts(void);
void forget_peer(struct rail *);
