"""Notes each overload of torch's operators that this thread calls, with the arguments given."""

import functools

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _push_mode
from torch.utils._pytree import tree_leaves

WRITTEN_IN_PYTHON = "inference_patches", "vllm", "_C"


class Recorder(TorchDispatchMode):
    def __init__(self, notes):
        super().__init__()
        self.note = functools.cache(lambda *words: print("operator", *words, sep="\t", file=notes))

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        is_cuda = any(getattr(leaf, "is_cuda", False) for leaf in tree_leaves((args, kwargs)))
        key = "CUDA" if is_cuda else "CPU"
        if operator.namespace in WRITTEN_IN_PYTHON:
            backend = torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, key))
            with self:  # to see the operators inside
                return operator.redispatch(backend, *args, **kwargs)
        given = [argument.name for argument in operator._schema.arguments[: len(args)]]
        self.note(str(operator), key, *given, *kwargs)
        return operator(*args, **kwargs)


@functools.cache
def start(notes):
    _push_mode(Recorder(notes))
