"The sampling operator on the CPU, against the plain version."

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close
from torch.utils.data import DataLoader

import mqsmot
from mqsmot.backends.operator import deformable_sample, plain_sample
from mqsmot.files import InputError

SHAPES = [(7, 9), (4, 5), (1, 3)]
PIXELS = sum(height * width for height, width in SHAPES)


def make_inputs(batch=2, queries=11, heads=3, head_width=8, points=2, dtype=torch.float32):
    "Values, locations (half of them off the map) and weights."
    torch.manual_seed(0)
    size = (batch, queries, heads, len(SHAPES), points)
    real = torch.promote_types(dtype, torch.float32)
    value = torch.randn(batch, PIXELS, heads, head_width).to(dtype)
    return value, 1.4 * torch.rand(*size, 2, dtype=real) - 0.2, torch.rand(size, dtype=real)


def results(sample, value, locations, weights):
    "The output and the three gradients."
    inputs = [tensor.detach().requires_grad_() for tensor in (value, locations, weights)]
    output = sample(inputs[0], SHAPES, *inputs[1:])
    grad = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).to(output)
    return [output.detach(), *torch.autograd.grad(output, inputs, grad)]


def assert_matches_plain(*inputs, sample=deformable_sample):
    for actual, expected in zip(results(sample, *inputs), results(plain_sample, *inputs), strict=True):
        tolerance = {"atol": 1e-4, "rtol": 1e-4} if expected.dtype == torch.float32 else {}
        assert_close(actual, expected, **tolerance)


def run_python(code, *args, **options):
    done = subprocess.run([sys.executable, "-c", code, *args], capture_output=True, text=True, timeout=300, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("head_width", [1, 5, 8, 16, 32])
def test_head_widths(head_width):
    assert_matches_plain(*make_inputs(head_width=head_width))


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16])
def test_number_types(dtype):
    assert_matches_plain(*make_inputs(dtype=dtype))


def test_autocast_with_bfloat16_weights():
    value, locations, weights = make_inputs(dtype=torch.bfloat16)
    with torch.autocast("cpu"):
        assert_matches_plain(value, locations, weights.bfloat16())


def test_bfloat16_is_rounded_once_and_as_torch_rounds():
    value, locations, weights = make_inputs(queries=300, dtype=torch.bfloat16)
    expected = deformable_sample(value.float(), SHAPES, locations, weights).bfloat16()
    assert torch.equal(deformable_sample(value, SHAPES, locations, weights), expected)


def test_borders_and_pixel_centres():
    "The slope jumps at a pixel's centre, so these sizes are powers of two, for which rounding cannot pick the side."
    shapes = [(4, 8)]
    steps = torch.cartesian_prod(torch.arange(-3, 20) / 16, torch.arange(-3, 12) / 8)
    locations = steps.view(1, -1, 1, 1, 1, 2).requires_grad_()
    value = torch.randn(1, 32, 1, 8, requires_grad=True)
    weights = torch.rand(locations.shape[:-1], requires_grad=True)
    outputs = [sample(value, shapes, locations, weights) for sample in (deformable_sample, plain_sample)]
    grads = [torch.autograd.grad(output.sum(), (value, locations, weights)) for output in outputs]
    assert_close(*outputs)
    assert_close(*grads, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("empty", ["batch", "queries", "points"])
def test_nothing_to_sample(empty):
    assert_matches_plain(*make_inputs(**{empty: 0}))


def test_non_contiguous_inputs():
    value, locations, weights = make_inputs()
    value = value.transpose(1, 3).contiguous().transpose(1, 3)
    assert_matches_plain(value, locations.repeat_interleave(2, -1)[..., ::2], weights[:1].expand_as(weights))


@pytest.mark.parametrize("far", [1e30, -1e30, 2.0**31, 2.0**63, -7.0])
@pytest.mark.parametrize("axis", [0, 1])
def test_far_locations_sample_nothing(far, axis):
    value, locations, weights = make_inputs()
    locations[..., axis] = far
    assert not any(result.any() for result in results(deformable_sample, value, locations, weights))


@pytest.mark.parametrize("wild", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_location_that_is_not_finite_spoils_only_its_own_head(wild, dtype):
    value, locations, weights = make_inputs(dtype=dtype)
    expected = deformable_sample(value, SHAPES, locations, weights)
    expected[0, 3, :8] = torch.nan
    locations[0, 3, 0, 1, 0, 0] = wild
    output, grad_value, *_ = results(deformable_sample, value, locations, weights)
    assert_close(output, expected, equal_nan=True)
    assert grad_value.isfinite().all()


@pytest.mark.parametrize(
    "spoil",
    [
        lambda v, s, xy, w: (v[:, 1:], s, xy, w),
        lambda v, s, xy, w: (v[:1], s, xy, w),
        lambda v, s, xy, w: (v[:, :, 1:], s, xy, w),
        lambda v, s, xy, w: (v.long(), s, xy, w),
        lambda v, s, xy, w: (v, [(-7, -9), *s[1:]], xy, w),
        lambda v, s, xy, w: (v, [(1, PIXELS)], xy, w),
        lambda v, s, xy, w: (v, s, xy[..., :1], w),
        lambda v, s, xy, w: (v, s, xy, w[:, 1:]),
    ],
)
def test_sizes_that_disagree_are_refused(spoil):
    value, locations, weights = make_inputs()
    with pytest.raises(InputError):
        deformable_sample(*spoil(value, SHAPES, locations, weights))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_opcheck(dtype):
    value, locations, weights = (tensor.requires_grad_() for tensor in make_inputs(dtype=dtype))
    flat_shapes = [size for shape in SHAPES for size in shape]
    torch.library.opcheck(torch.ops.mqsmot.deformable_sample.default, (value, flat_shapes, locations, weights))


def test_traces_as_one_graph():
    assert_matches_plain(*make_inputs(), sample=torch.compile(deformable_sample, backend="aot_eager", fullgraph=True))


def test_onnx_export_gets_the_plain_version(monkeypatch):
    class Sampler(torch.nn.Module):
        def forward(self, value, locations, weights):
            return deformable_sample(value, SHAPES, locations, weights)

    assert "mqsmot.deformable_sample" in torch.export.export(Sampler(), make_inputs()).graph_module.code
    monkeypatch.setattr(torch.onnx, "is_in_onnx_export", lambda: True)
    assert "mqsmot.deformable_sample" not in torch.export.export(Sampler(), make_inputs()).graph_module.code


@pytest.fixture
def restore_threads():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


def test_same_bits_on_any_number_of_threads(restore_threads):
    inputs, runs = make_inputs(queries=700), []
    for threads in (1, 2, 5):
        torch.set_num_threads(threads)
        runs.append(results(deformable_sample, *inputs))
    assert_close(runs[1:], runs[:-1], atol=0, rtol=0)


def test_python_threads(restore_threads):
    torch.set_num_threads(2)
    inputs = make_inputs(queries=700)
    with ThreadPoolExecutor(4) as pool:
        runs = list(pool.map(lambda _: results(deformable_sample, *inputs), range(12)))
    assert_close(runs, [results(deformable_sample, *inputs)] * 12, atol=0, rtol=0)


@pytest.mark.skipif(sys.platform != "linux", reason="forking is safe only on Linux")
def test_forked_workers_after_use_in_the_parent(restore_threads):
    torch.set_num_threads(2)
    inputs = make_inputs(queries=700)
    expected = results(deformable_sample, *inputs)

    def work(_):
        return results(deformable_sample, *inputs)

    loader = DataLoader(range(2), collate_fn=work, num_workers=1, multiprocessing_context="fork", timeout=120)
    assert_close(list(loader), [expected] * 2, atol=0, rtol=0)


SAMPLE_ONCE = """
import torch
from mqsmot.backends import cpu_kernel
value, locations = torch.ones(1, 4, 1, 8), torch.full((1, 1, 1, 1, 1, 2), 0.5)
assert cpu_kernel.forward(value, [2, 2], locations, torch.ones(1, 1, 1, 1, 1)).sum() == 8
print(cpu_kernel._compiled(cpu_kernel.forward_kernel, 8, torch.float32).cache_hits)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="sets the cache folder as Linux does")
def test_kernels_are_kept_when_the_package_cannot_be_written_to(tmp_path):
    package = shutil.copytree(
        Path(mqsmot.__file__).parent, tmp_path / "mqsmot", ignore=shutil.ignore_patterns("__pycache__", "assets")
    )
    blocked = package / "backends" / "__pycache__"
    blocked.touch()  # a file in the folder's place stops even root, whom permissions do not

    def cache_hits(folder):
        env = {**os.environ, "XDG_CACHE_HOME": str(folder), "NUMBA_CACHE_DIR": ""}
        return int(run_python(SAMPLE_ONCE, cwd=tmp_path, env=env))

    assert [cache_hits(tmp_path / "cache"), cache_hits(tmp_path / "cache")] == [0, 1]
    assert [path.name.count("forward") for path in (tmp_path / "cache").rglob("*.nbi")] == [1]
    assert cache_hits(blocked) == 0  # with nowhere to write, it still runs
