"""A vLLM worker extension, through which a test looks into each rank of its server."""

import psutil
import torch


class Probe:
    def probe_memory(self):
        return {
            "allocated": torch.cuda.memory_allocated(),
            "reserved": torch.cuda.memory_reserved(),
            "resident": psutil.Process().memory_info().rss,
        }

    def probe_graphs(self):
        """The kind of graph that a decode step gets, for each size of batch."""
        runner, batches = self.model_runner, range(1, self.scheduler_config.max_num_seqs + 1)
        if first := getattr(runner, "cudagraph_dispatcher", None):
            return [
                first.dispatch(n * first.uniform_decode_query_len, True)[0].name for n in batches
            ]
        each, newer = runner.decode_query_len, runner.cudagraph_manager
        return [newer.dispatch(n, n * each, each, 0, each).cg_mode.name for n in batches]
