"""Every op traces whole into operators that pass torch's own checks."""

import inspect
import re

import pytest
import torch
from op_cases import CASES
from sparse_cases import random_sites
from torch.utils._pytree import tree_leaves, tree_map_only

from mmsparse import ops
from mmsparse.sparse import CoordSet, KernelSpec


def new_map(coords):
    kernel_map, sites = CoordSet(coords, (5, 6, 7), 2).kernel_map(STRIDED)
    return kernel_map.table, sites.coords


STRIDED = KernelSpec.make("regular", 3, 3, 2, 1)
TRACED = CASES | {"maps": lambda device: (new_map, [random_sites((5, 6, 7), 2, 41, device).coords])}


class Calls(torch.fx.Interpreter):
    """Runs a traced graph, and notes its calls of our operators."""

    def call_function(self, target, args, kwargs):
        if getattr(target, "namespace", None) == "mmsparse":
            self.seen.append((target, tree_map_only(torch.Tensor, leaf, args)))
        return super().call_function(target, args, kwargs)


def leaf(tensor):
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def outcome(function, arguments):
    results = tree_leaves(function(*arguments))
    learnt = [x for x in tree_leaves(arguments) if torch.is_tensor(x) and x.requires_grad]
    return results, torch.autograd.grad(results[0].sin().sum(), learnt) if learnt else ()


def test_every_op_has_a_case():
    functions = {name for name, _ in inspect.getmembers(ops, inspect.isfunction)}
    named = {word for name in CASES for word in re.findall(r"\w+", name)}
    # A trace of these holds no kernel of ours.
    assert functions - named == {"force_kernels", "identity_grid", "linear", "gelu_mlp"}


@pytest.mark.parametrize("name", TRACED)
def test_traced_ops_equal_eager_ones_and_pass_opcheck(device, compiler, name):
    function, arguments = TRACED[name](device)
    seen = []

    def backend(graph, _):
        calls = Calls(graph)
        calls.seen = seen
        return calls.run

    traced = torch.compile(lambda *given: function(*given), backend=backend, fullgraph=True)
    torch.testing.assert_close(outcome(traced, arguments), outcome(function, arguments))
    assert seen
    for operator, given in seen:
        # Two indexes of the same sites may differ, since threads race to fill them.
        racing = device == "cuda" and operator.__name__.startswith("build_index")
        checks = {"test_utils": ("test_schema", "test_faketensor")} if racing else {}
        torch.library.opcheck(operator, given, **checks)


def test_an_operator_notices_that_a_table_has_changed():
    table, x = torch.tensor([[0], [1]], dtype=torch.int32), torch.ones(2, 1, requires_grad=True)
    for mode in (torch.enable_grad, torch.inference_mode):
        with mode():
            changing = table.clone()
            for want in ([1.0, 1.0], [0.0, 1.0]):
                arguments = x.detach(), torch.ones(1, 1, 1), torch.ones(2, 1), changing, 2, False, 1
                got = torch.ops.mmsparse._conv_feature_grad(*arguments, False)
                assert got.flatten().tolist() == want
                changing[0] = -1
