"The CUDA routes of the sampling operator: as far as a CPU can check them, and in full where there is a GPU."

import os
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from test_operator import SHAPES, assert_matches_plain, make_inputs, results, run_python

from mqsmot.backends import operator
from mqsmot.backends.operator import deformable_sample, plain_sample

MMCV_MODULE = "mmcv.ops.multi_scale_deform_attn"
needs_triton = pytest.mark.skipif(not find_spec("triton"), reason="needs Triton")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def check_kernels(device):
    for dtype in (torch.float32, torch.float16, torch.bfloat16, torch.float64):
        assert_matches_plain(*(tensor.to(device) for tensor in make_inputs(dtype=dtype)))
    for sizes in ({"head_width": 5}, {"head_width": 32, "queries": 4}, {"queries": 0}, {"heads": 1, "queries": 1}):
        assert_matches_plain(*(tensor.to(device) for tensor in make_inputs(**sizes)))
    value, locations, weights = (tensor.to(device) for tensor in make_inputs(queries=3))
    assert_matches_plain(value.mT.contiguous().mT, locations.mT.contiguous().mT, weights.bfloat16())
    for wild in (1e30, -1e30, torch.inf, torch.nan):
        output, grad_value, *_ = results(deformable_sample, value, torch.full_like(locations, wild), weights)
        assert not output.nan_to_num().any() and not grad_value.any()


def check_under_interpreter():
    kernels = import_module("mqsmot.backends.cuda_kernel")
    operator._kernels = lambda _: kernels
    check_kernels("cpu")


def check_compiles_for_sm_90():
    import triton
    from triton.backends.compiler import GPUTarget

    from mqsmot.backends.cuda_kernel import backward_kernel, forward_kernel

    constants = {"LEVELS": 4, "POINTS": 4, "HEAD_WIDTH": 32, "ROWS": 16, "CHANNELS": 32}
    known = dict.fromkeys(["rows", "pixels", "queries", "heads"], "i32") | dict.fromkeys(constants, "constexpr")
    for kernel in (forward_kernel, backward_kernel):
        for value in ("*fp32", "*fp16", "*bf16"):
            signature = dict.fromkeys(kernel.arg_names, "*fp32") | known | {"value": value, "shapes": "*i64"}
            source = triton.compiler.ASTSource(kernel, signature, constants)
            assert triton.compile(source, target=GPUTarget("cuda", 90, 32)).asm["cubin"]


def run_alone(check, **settings):
    "Triton decides between compiling and interpreting when it is imported, so each needs a new process."
    code = f"import {Path(__file__).stem} as tests; tests.{check.__name__}()"
    run_python(code, env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **settings})


@needs_triton
def test_triton_under_the_interpreter():
    run_alone(check_under_interpreter, TRITON_INTERPRET="1")


@needs_triton
def test_triton_compiles_for_sm_90(tmp_path):
    run_alone(check_compiles_for_sm_90, TRITON_INTERPRET="0", TRITON_CACHE_DIR=str(tmp_path))


@needs_gpu
@needs_triton
def test_triton_on_a_gpu(monkeypatch):
    monkeypatch.setenv("MQSMOT_TRITON", "1")
    check_kernels("cuda")


@needs_gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_default_route_on_a_gpu(monkeypatch, dtype):
    monkeypatch.delenv("MQSMOT_TRITON", raising=False)

    def on_gpu(value, shapes, locations, weights):
        return deformable_sample(value.cuda(), shapes, locations.cuda(), weights.cuda()).cpu()

    assert_matches_plain(*make_inputs(dtype=dtype), sample=on_gpu)


@pytest.fixture
def routes(monkeypatch):
    "Make CPU tensors pass for CUDA ones, put stand-ins in the place of mmcv and Triton, and list those that are used."
    used, cpu_kernel = [], import_module("mqsmot.backends.cpu_kernel")

    def mmcv_apply(value, sizes, starts, locations, weights, step):
        used.append("mmcv")
        assert sizes.dtype == starts.dtype == torch.int64 and starts.tolist() == [0, 63, 83]
        assert all(tensor.is_contiguous() and tensor.dtype == torch.float32 for tensor in (value, locations, weights))
        assert len(value) % min(len(value), step) == 0
        return plain_sample(value, sizes.tolist(), locations, weights)

    def triton_forward(*args):
        used.append("triton")
        return cpu_kernel.forward(*args)

    mmcv = SimpleNamespace(MultiScaleDeformableAttnFunction=SimpleNamespace(apply=mmcv_apply))
    monkeypatch.setitem(sys.modules, MMCV_MODULE, mmcv)
    monkeypatch.setitem(sys.modules, "mqsmot.backends.cuda_kernel", SimpleNamespace(forward=triton_forward))
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    monkeypatch.delenv("MQSMOT_TRITON", raising=False)
    operator._mmcv_function.cache_clear()
    yield used
    operator._mmcv_function.cache_clear()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_cuda_takes_mmcv_where_it_is_installed(routes, dtype):
    value, locations, weights = make_inputs(batch=3, dtype=dtype)
    assert_matches_plain(value.mT.contiguous().mT, locations, weights)
    assert_matches_plain(*make_inputs(queries=0))  # mmcv would launch an empty grid, which CUDA refuses
    assert routes == ["mmcv"]


def test_cuda_takes_the_plain_version_without_mmcv(routes, monkeypatch):
    monkeypatch.setitem(sys.modules, MMCV_MODULE, None)
    assert_matches_plain(*make_inputs())
    assert routes == []


def test_cuda_takes_triton_when_asked(routes, monkeypatch):
    monkeypatch.setenv("MQSMOT_TRITON", "1")
    value, locations, weights = make_inputs()
    deformable_sample(value, SHAPES, locations, weights)
    assert routes == ["triton"]
