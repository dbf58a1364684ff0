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
        dispatcher = self.model_runner.cudagraph_dispatcher
        return [
            dispatcher.dispatch(batch * dispatcher.uniform_decode_query_len, True)[0].name
            for batch in range(1, self.scheduler_config.max_num_seqs + 1)
        ]
