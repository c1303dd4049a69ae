"The CUDA routes of the sampling operator: as far as a CPU can check them, and in full where there is a GPU."

import os
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from test_operator import SHAPES, assert_matches_plain, make_inputs, results, run_python

from mqsmot.backends import operator
from mqsmot.backends.operator import deformable_sample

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
    for dtype in torch.float32, torch.bfloat16:
        value, locations, weights = make_inputs(dtype=dtype)
        assert operator._triton_is_right(value, SHAPES, locations, weights)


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
    assert all(operator._verdicts.values()) or not find_spec("triton")


@pytest.fixture
def as_if_cuda(monkeypatch):
    "CPU tensors pass for CUDA ones."
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    monkeypatch.setattr(operator, "_verdicts", {})
    monkeypatch.delenv("MQSMOT_TRITON", raising=False)
    operator._mmcv_function.cache_clear()
    yield
    operator._mmcv_function.cache_clear()


@pytest.fixture
def kernel(as_if_cuda, monkeypatch):
    "The CPU kernel in the place of Triton's, with its calls counted."
    cpu = import_module("mqsmot.backends.cpu_kernel")
    kernel = SimpleNamespace(forward=Mock(wraps=cpu.forward), backward=Mock(wraps=cpu.backward), real=cpu)
    monkeypatch.setitem(sys.modules, "mqsmot.backends.cuda_kernel", kernel)
    monkeypatch.setitem(sys.modules, "mmcv.ops.multi_scale_deform_attn", None)
    return kernel


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_kernel_that_agrees_is_checked_once_and_then_used(kernel, dtype):
    with torch.inference_mode(), torch.autocast("cpu"):  # as in tracking
        value, locations, weights = make_inputs(dtype=dtype)
        seed = torch.get_rng_state()
        for _ in range(3):
            deformable_sample(value, SHAPES, locations, weights)
    assert (kernel.forward.call_count, kernel.backward.call_count) == (1 + 3, 1) and seed.equal(torch.get_rng_state())


def test_samples_on_the_kinks_do_not_fail_the_check(kernel):
    value, locations, weights = make_inputs()
    sizes = torch.tensor(SHAPES).flip(-1)[:, None]
    assert operator._triton_is_right(value, SHAPES, ((locations * sizes).floor() + 0.5) / sizes, weights)


@pytest.mark.parametrize("fault", ["output", "values", "locations", "weights", "not a number", "no compiler"])
def test_a_faulty_kernel_gives_way_to_the_plain_version(kernel, fault, caplog):
    def backward(*args):
        grads = zip(("values", "locations", "weights"), kernel.real.backward(*args), strict=True)
        return [grad * (0.9 if name == fault else 1) for name, grad in grads]

    factor = {"output": 0.9, "not a number": torch.nan}.get(fault, 1)
    kernel.forward.side_effect = (
        OSError(fault) if fault == "no compiler" else lambda *args: factor * kernel.real.forward(*args)
    )
    kernel.backward.side_effect = backward
    for _ in range(2):
        assert_matches_plain(*make_inputs())
    assert kernel.forward.call_count == 1 and caplog.text.count("not using the Triton kernel") == 1


@pytest.mark.parametrize("choice", [0, 1])
def test_the_check_can_be_overruled(kernel, monkeypatch, choice):
    monkeypatch.setenv("MQSMOT_TRITON", str(choice))
    assert_matches_plain(*make_inputs())
    assert kernel.forward.call_count == choice
