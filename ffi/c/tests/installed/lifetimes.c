// Handles outlive their engine, are freed in any order, stay with the parent of a fork, and may be left at exit.

#include "harness.h"

#include <poll.h>
#include <sys/wait.h>
#include <unistd.h>

// One handle of each type, with a ticket open and an event unread.
struct everything {
    struct pair pair;
    fanrail_queue_t *queue;
    fanrail_ticket_t *ticket;
    fanrail_transfer_t *transfer;
    fanrail_message_t *message;
    fanrail_event_t *event;
};
enum { HANDLES = 12 };

static struct everything open_everything(void) {
    struct everything all = {.pair = open_pair()};
    const fanrail_layout_t layout = range(0, 0, REGION_BYTES);
    const fanrail_part_t part = {all.pair.local, all.pair.remote, &layout};
    OK(fanrail_queue_new(&all.queue));
    OK(fanrail_engine_watch_peers(all.pair.near, all.queue));
    OK(fanrail_engine_watch_peers(all.pair.far, all.queue));
    OK(fanrail_queue_wait_timeout(all.queue, PATIENCE_NS, &all.event));
    OK(fanrail_peer_send(all.pair.to_far, "x", 1));
    OK(fanrail_engine_recv_timeout(all.pair.far, PATIENCE_NS, &all.message));
    OK(fanrail_peer_ticket(all.pair.to_near, NULL, &all.ticket));
    OK(fanrail_ticket_notify(all.ticket, all.queue, 1));
    OK(fanrail_peer_write(all.pair.to_far, &part, 1, NULL, &all.transfer));
    OK(fanrail_transfer_notify(all.transfer, all.queue, 2));
    return all;
}

static void free_one(const struct everything *all, int which) {
    switch (which) {
    case 0: fanrail_engine_free(all->pair.near); break;
    case 1: fanrail_engine_free(all->pair.far); break;
    case 2: fanrail_peer_free(all->pair.to_far); break;
    case 3: fanrail_peer_free(all->pair.to_near); break;
    case 4: fanrail_region_free(all->pair.local); break;
    case 5: fanrail_region_free(all->pair.published); break;
    case 6: fanrail_remote_region_free(all->pair.remote); break;
    case 7: fanrail_queue_free(all->queue); break;
    case 8: fanrail_ticket_free(all->ticket); break;
    case 9: fanrail_transfer_free(all->transfer); break;
    case 10: fanrail_message_free(all->message); break;
    default: fanrail_event_free(all->event);
    }
}

// Each handle goes first once, and the others follow by several steps. The sanitizer is the judge.
static void handles_are_freed_in_any_order(void) {
    const int steps[] = {1, 5, 7, 11};
    for (int first = 0; first < HANDLES; first++) {
        const struct everything all = open_everything();
        for (int i = 0; i < HANDLES; i++) free_one(&all, (first + i * steps[first % 4]) % HANDLES);
    }
}

static void handles_outlive_their_engine_and_fail(void) {
    const struct everything all = open_everything();
    fanrail_region_t *region;
    const char *name;
    OK(fanrail_transfer_wait(all.transfer, NULL));
    OK(fanrail_engine_close(all.pair.far));
    GIVES(FANRAIL_ERROR_CLOSED, fanrail_engine_alloc(all.pair.far, FANRAIL_DEVICE_HOST, PAGE, NULL, &region));
    free_one(&all, 0), free_one(&all, 1);

    GIVES(FANRAIL_ERROR_CLOSED, fanrail_ticket_poll(all.ticket, NULL));
    GIVES(FANRAIL_ERROR_CLOSED, fanrail_peer_send(all.pair.to_near, "x", 1));
    OK(fanrail_transfer_poll(all.transfer, NULL));
    OK(fanrail_peer_name(all.pair.to_far, &name));
    CHECK(strcmp(name, "far") == 0 && memcmp(all.pair.local_bytes, all.pair.published_bytes, REGION_BYTES) == 0);
    for (int i = 2; i < HANDLES; i++) free_one(&all, i);
}

static void use_inherited_handles(const struct everything *all) {
    const fanrail_layout_t layout = range(0, 0, 1);
    fanrail_event_t *event;
    const char *text;
    size_t size;
    const fanrail_status_t statuses[] = {
        fanrail_engine_address(all->pair.near, &text), fanrail_engine_peers(all->pair.near, NULL, 0, &size),
        fanrail_engine_close(all->pair.near),          fanrail_peer_send(all->pair.to_far, "x", 1),
        fanrail_region_close(all->pair.published),     fanrail_remote_region_size(all->pair.remote, &size),
        fanrail_queue_poll(all->queue, &event),        fanrail_ticket_revoke(all->ticket),
        fanrail_transfer_wait(all->transfer, NULL),    write_and_wait(&all->pair, &layout, NULL),
    };
    for (size_t i = 0; i < sizeof statuses / sizeof *statuses; i++) GIVES(FANRAIL_ERROR_FORKED, statuses[i]);
    SAID("parent process");
    OK(fanrail_log_flush());
    for (int i = 0; i < HANDLES; i++) free_one(all, i);
}

static void a_forked_child_is_refused_and_harms_nothing(void) {
    const struct everything all = open_everything();
    OK(fanrail_transfer_wait(all.transfer, NULL));
    // The sanitizer's allocator is not fork-safe, so let the other threads fall idle first.
    poll(NULL, 0, 100);
    const pid_t child = fork();
    CHECK(child >= 0);
    if (child == 0) {
        alarm(20);
        use_inherited_handles(&all);
        _exit(0);
    }
    int status;
    CHECK(waitpid(child, &status, 0) == child && status == 0);

    const fanrail_layout_t layout = range(0, 0, 1);
    GIVES(FANRAIL_PENDING, fanrail_ticket_poll(all.ticket, NULL));
    OK(write_and_wait(&all.pair, &layout, NULL));
    for (int i = 0; i < HANDLES; i++) free_one(&all, i);
}

// The process's exit status is the check. What is static has not leaked.
static void a_transfer_is_left_running_for_the_exit(void) {
    static struct pair pair;
    static fanrail_transfer_t *transfer;
    const uint32_t page = 0;
    const fanrail_layout_t endless = {.struct_size = sizeof endless, .kind = FANRAIL_LAYOUT_PAGES, .count = 1,
        .len = REGION_BYTES, .src_pages = &page, .dst_pages = &page, .layers = 1 << 26};
    pair = open_pair();
    const fanrail_part_t part = {pair.local, pair.remote, &endless};
    OK(fanrail_peer_write(pair.to_far, &part, 1, NULL, &transfer));
    GIVES(FANRAIL_PENDING, fanrail_transfer_wait_timeout(transfer, 50000000, NULL));
}

void test_lifetimes(void) {
    handles_are_freed_in_any_order();
    handles_outlive_their_engine_and_fail();
    a_forked_child_is_refused_and_harms_nothing();
    a_transfer_is_left_running_for_the_exit();
}
