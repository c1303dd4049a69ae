"""Deformable attention against mmcv's own Python, from `mmcv-lite`, which lacks only the compiled extension."""

import sys
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

import pytest
import torch
from test_operator import PIXELS, SHAPES, assert_matches_plain, make_inputs, results
from test_operator_cuda import as_if_cuda  # noqa: F401 (a fixture)
from torch.testing import assert_close

from mqsmot.backends.operator import deformable_sample
from mqsmot.model.attention import DeformableAttention
from mqsmot.model.encoder import point_sizes
from mqsmot.model.trunk import Features

pytestmark = pytest.mark.skipif(not find_spec("mmcv"), reason="needs mmcv-lite")
MODULE = "mmcv.ops.multi_scale_deform_attn"
SIZES, STARTS = torch.tensor(SHAPES), torch.tensor([0, 63, 83])


class Extension(ModuleType):
    "In place of `mmcv._ext`: the two functions that the wrapper calls, with the checks of the compiled ones."

    calls = []

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)

    def ms_deform_attn_forward(self, value, sizes, starts, locations, weights, im2col_step):
        self.calls.append("forward")
        assert all(tensor.is_contiguous() for tensor in (value, sizes, starts, locations, weights))
        assert value.dtype == locations.dtype == weights.dtype == torch.float32
        assert sizes.dtype == starts.dtype == torch.int64 and starts.equal(STARTS)
        assert weights.numel() and len(value) % min(len(value), im2col_step) == 0
        return sys.modules[MODULE].multi_scale_deformable_attn_pytorch(value, sizes, locations, weights)

    def ms_deform_attn_backward(self, value, sizes, starts, locations, weights, grad, *grads, im2col_step):
        self.calls.append("backward")
        inputs = [tensor.detach().requires_grad_() for tensor in (value, locations, weights)]
        with torch.enable_grad():
            output = sys.modules[MODULE].multi_scale_deformable_attn_pytorch(inputs[0], sizes, *inputs[1:])
        for target, result in zip(grads, torch.autograd.grad(output, inputs, grad), strict=True):
            target += result


@pytest.fixture(scope="module")
def mmcv():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "mmcv._ext", Extension("mmcv._ext"))
        yield import_module(MODULE)
    for name in [name for name in sys.modules if name.startswith("mmcv.ops")]:
        del sys.modules[name]


def test_the_operator(mmcv):
    def theirs(value, shapes, locations, weights):
        return mmcv.multi_scale_deformable_attn_pytorch(value, SIZES, locations, weights)

    assert_close(results(deformable_sample, *make_inputs()), results(theirs, *make_inputs()), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("reference", ["boxes", "points"])
def test_the_whole_layer(mmcv, reference):
    torch.manual_seed(0)
    ours = DeformableAttention(32, heads=4, levels=3, points=2)
    theirs = mmcv.MultiScaleDeformableAttention(32, 4, 3, 2, dropout=0, batch_first=True)
    assert_close(ours.offsets.bias, theirs.sampling_offsets.bias)  # the heads start out looking in the same directions
    layers = {
        "offsets": "sampling_offsets",
        "weights": "attention_weights",
        "value": "value_proj",
        "output": "output_proj",
    }
    pairs = [(ours.get_submodule(our), theirs.get_submodule(their)) for our, their in layers.items()]
    for our, their in pairs:
        our.reset_parameters()  # no weight at zero
        their.load_state_dict(our.state_dict())

    query, memory = (torch.randn(2, rows, 32, requires_grad=True) for rows in (7, PIXELS))
    boxes = given = torch.rand(2, 7, 3, 4)
    if reference == "points":
        given, sizes = boxes[..., :2], point_sizes(Features(memory, SHAPES, (56, 72)), 2)
        boxes = torch.cat([given, sizes.expand_as(given)], -1)
    outputs = (
        ours(query, boxes, memory, SHAPES),
        theirs(query, value=memory, identity=0, reference_points=given, spatial_shapes=SIZES, level_start_index=STARTS),
    )
    gradients = [
        torch.autograd.grad(output.square().sum(), [query, memory, *(layer.weight for layer in side)])
        for output, side in zip(outputs, zip(*pairs, strict=True), strict=True)
    ]
    assert_close(*outputs, atol=1e-5, rtol=1e-4)
    assert_close(*gradients, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_cuda_without_triton_goes_through_the_wrapper(mmcv, as_if_cuda, monkeypatch, dtype):  # noqa: F811
    monkeypatch.setitem(sys.modules, "mqsmot.backends.cuda_kernel", None)
    Extension.calls.clear()
    value, locations, weights = make_inputs(batch=3, dtype=dtype)
    assert_matches_plain(value.mT.contiguous().mT, locations, weights)
    assert_matches_plain(*make_inputs(queries=0))  # mmcv would launch an empty grid, which CUDA refuses
    assert Extension.calls == ["forward", "backward"]
