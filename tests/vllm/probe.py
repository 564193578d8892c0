"""Loaded into each worker by `--worker-extension-cls`, for tests to see and spoil its cache."""

import os
import queue
import signal
import threading
import time

import torch

from fanrail.vllm._layout import Plan
from fanrail.vllm._orders import Offer
from fanrail.vllm._steps import Steps
from fanrail.vllm._worker import Worker

#: No model computes this, and it is finite, as masked positions must be.
JUNK = 3.0
#: About a quarter of a second.
DELAY_CYCLES = 500_000_000


class Probe:
    def _layers(self):
        return self.model_runner.kv_caches

    def spoil(self):
        """A state's tensor has bytes, so the numbers go into the storage that all layers share."""
        first = self._layers()[0]
        whole = torch.empty(0, dtype=self.model_config.dtype, device=first.device)
        whole.set_(first.untyped_storage()).fill_(JUNK)
        if first.is_cuda:
            torch.cuda.synchronize()
        else:
            self.first_words = [it.view(torch.int32)[:, 0, 0, 0].numpy() for it in self._layers()]
            self.junk = whole.view(torch.int32)[0].item()

    def warm_up(self):
        """A later pipeline stage needs this run, which vLLM skips with the tests' flags."""
        self.model_runner.profile_run()

    def pages_written(self):
        """How many pages have changed since `spoil`, by their first four bytes."""
        # Unlike PyTorch's calls, these do not queue for the GIL again.
        return sum(it != self.junk for column in self.first_words for it in column.tolist())

    def reverse_heads_of_next_states(self):
        """The mistake that is hardest to see: the recurrent states have each other's heads."""
        writes, layers = Plan.writes, self.compilation_config.static_forward_context

        def wrong_writes(plan, src, dst):
            Plan.writes = writes
            for group, span in zip(
                self.model_runner.kv_cache_config.kv_cache_groups, src, strict=True
            ):
                for name in group.layer_names if hasattr(group.kv_cache_spec, "shapes") else ():
                    state = layers[name].kv_cache[1][span.blocks[0]]
                    state.copy_(state.flip(0))
                    state.cpu()  # This waits for a GPU's kernels.
            return writes(plan, src, dst)

        Plan.writes = torch.inference_mode()(wrong_writes)

    def watch_gpu(self):
        """Counts replays of CUDA graphs, and delays the kernels of each step that offers blocks.

        A tiny model's kernels would otherwise end before any write could overtake them.
        """
        replay, begin, self.replays = torch.cuda.CUDAGraph.replay, Steps.begin, 0

        def counted_replay(graph):
            self.replays += 1
            replay(graph)

        def delayed_begin(steps, orders):
            begin(steps, orders)
            if steps.has_offers:
                torch.cuda._sleep(DELAY_CYCLES)

        torch.cuda.CUDAGraph.replay, Steps.begin = counted_replay, delayed_begin

    def graphs_replayed(self):
        return self.replays

    def send_next_early_prompt_too_soon(self):
        """The writes of that prompt do not wait for the kernels that fill its blocks."""
        submit = Worker.submit

        def hasty_submit(worker, orders, gate):
            if any(isinstance(it, Offer) and it.is_early for it in orders):
                Worker.submit = submit
                submit(worker, orders, lambda _: {})
            else:
                submit(worker, orders, gate)

        Worker.submit = hasty_submit

    def freeze_on_first_page(self, group):
        """Stops a process group when a page arrives. From outside, that would come too late."""

        def watch():
            deadline = time.monotonic() + 600
            while time.monotonic() < deadline:
                if self.pages_written():
                    os.killpg(int(group), signal.SIGSTOP)
                    time.sleep(0.2)
                    self.frozen_at.put(self.pages_written())
                    return
                time.sleep(0.02)

        self.frozen_at = queue.Queue()
        threading.Thread(target=watch, daemon=True).start()

    def pages_when_frozen(self):
        return self.frozen_at.get(timeout=60)
