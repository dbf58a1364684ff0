import torch
from torch.utils._python_dispatch import TorchDispatchMode

from inference_patches.ops import library

doubled = library.define("doubled(Tensor x) -> Tensor", lambda x: x + x, torch.empty_like)
OP = torch.ops.inference_patches.doubled.default


def test_a_dispatch_mode_sees_the_operator_whole():
    seen = []

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(op)
            return op(*args, **kwargs or {})

    x = torch.ones(2)
    with Watching():
        out = doubled(x)
    assert seen == [OP] and out.tolist() == doubled(x).tolist() == [2, 2]


def test_a_compiler_sees_the_operator_whole():
    targets = []

    def backend(graph, _):
        targets.extend(node.target for node in graph.graph.nodes if node.op == "call_function")
        return graph

    torch.compile(lambda x: doubled(x), backend=backend, fullgraph=True)(torch.ones(2))
    assert targets == [OP]
