/* What the benchmarks share. */
#pragma once

#include "steps.h"

unsigned reap(struct rail *);
void report(const char *label, double (*measure)(void), unsigned runs);
