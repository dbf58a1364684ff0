"""Runs in an SGLang environment: loads the plugins, calls the model's own `_compute_q_b`, and
prints what happened. With `spawn`, a spawned process does that, as SGLang's schedulers do."""

import json
import multiprocessing
import sys
from types import SimpleNamespace

sys.modules["vllm"] = None  # it shares the borrowed packages, and a rollout worker has none


def report(import_first):
    import torch
    from sglang.srt.plugins import load_plugins

    if not import_first:
        load_plugins()
    from sglang.srt.models import deepseek_v4

    load_plugins()
    outcome = {
        "hooked": hasattr(deepseek_v4.fused_q_norm_rope, "__wrapped__"),
        "ours_imported": "inference_patches_native.bindings" in sys.modules,
    }
    if outcome["hooked"]:
        from inference_patches.hosts.sglang import assert_route
        from tests.oracles import query_rms as oracle

        assert_route()
        device = "cuda" if torch.cuda.is_available() else "cpu"
        q = torch.randn(64, 4, 512, device=device).bfloat16()
        freqs_cis = torch.polar(torch.ones(64, 32), torch.randn(64, 32)).to(device)
        positions = torch.randperm(64, device=device)
        layer = SimpleNamespace(
            **{"wq_b": lambda rows: (rows, None), "n_local_heads": 4, "head_dim": 512, "eps": 1e-6},
            **{"freqs_cis": freqs_cis, "use_mega_attention": False, "q_head_norm": True},
        )
        expected = oracle.with_rope(oracle.norm(q, 1e-6), freqs_cis, positions)
        outcome["equal"] = [
            deepseek_v4.MQALayer._compute_q_b(layer, q.flatten(1), positions, out).equal(expected)
            for out in (None, q.new_full((64, 16, 512), torch.nan)[:, 4:8])
        ]
    print("OUTCOME", json.dumps(outcome), flush=True)


if __name__ == "__main__":
    if sys.argv[1:] == ["spawn"]:
        child = multiprocessing.get_context("spawn").Process(target=report, args=(True,))
        child.start()
        child.join()
        sys.exit(child.exitcode)
    report(import_first=False)
