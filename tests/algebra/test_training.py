"""The algebra and the models inside PyTorch: gradients, compilation, vmap and autocast."""

import subprocess
import sys

import numpy as np
import pytest

import nmode
from tests.reference import normal

torch = pytest.importorskip("torch")


def cp(x, a, b, c):
    return nmode.CPTensor(x[0, 0, :2], [a, b, c])


def tucker(x, a, b, c):
    return nmode.TuckerTensor(x[:2, :2], [a, b, None])


# Functions of a (3, 4, 3) tensor and of three factors with 2 columns.
CALLS = {
    "unfold": lambda x, *_: nmode.fold(nmode.unfold(x, 1) ** 2, 1, x.shape),
    "fiber": lambda x, *_: nmode.fiber(x, 1, (0, -1)) * nmode.slices(x, 2)[1],
    "mode_product": lambda x, a, b, c: nmode.mode_product(x, b.mT, 1),
    "mode_product of a view": lambda x, a, b, c: nmode.mode_product(x.mT, c[:, 0], 1),
    "mode_product with a list": lambda x, *_: nmode.mode_product(x, [0.1, 0.2, 0.3], 0),
    "multi_mode_product": lambda x, a, b, c: nmode.multi_mode_product(
        x, [a, b[:, 0], c], adjoint=True
    ),
    "kronecker": lambda x, a, b, c: nmode.kronecker([a, b.mT]),
    "khatri_rao": lambda x, *factors: nmode.khatri_rao(factors),
    "hadamard": lambda x, a, b, c: nmode.hadamard([a, c, a]),
    "outer": lambda x, *factors: nmode.outer([f[:, 0] for f in factors]),
    "mttkrp": lambda x, *factors: nmode.mttkrp(x, factors, 1),
    "norm": lambda x, *_: nmode.norm(x),
    "inner": lambda x, *_: nmode.inner(x, x.flip(0)),
    "diagonal_tensor": lambda x, a, b, c: nmode.diagonal_tensor(a[:, 0], 3),
    "symmetrize": lambda x, *_: nmode.symmetrize(x, (0, 2)),
    "cp.normalize": lambda *args: torch.cat(cp(*args).normalize().factors),
    "cp.to_tucker": lambda *args: cp(*args).to_tucker().core,
    "inner of models": lambda *args: nmode.inner(cp(*args), tucker(*args)),
    "change_basis": lambda *args: tucker(*args).change_basis([args[1][:2], None, None]).factors[0],
}
for build in (cp, tucker):
    CALLS |= {
        f"{build.__name__}.{name}": lambda *args, build=build, call=call: call(build(*args), *args)
        for name, call in {
            "to_dense": lambda model, *_: model.to_dense(),
            "index": lambda model, *_: model[1, ::-1],
            "entries": lambda model, *_: model.entries([[0, -1], [1, 1], [2, 0]]),
            "norm": lambda model, *_: nmode.norm(model),
            "inner": lambda model, x, *_: nmode.inner(x, model),
            "mttkrp": lambda model, x, *factors: nmode.mttkrp(model, factors, 0),
        }.items()
    }
every_call = pytest.mark.parametrize("name", CALLS)


def inputs(on, rng, dtype=np.float64, batch=(), size=4):
    shapes = [(3, size, 3), (3, 2), (size, 2), (3, 2)]
    return [on(normal(rng, (*batch, *shape), dtype)) for shape in shapes]


@every_call
@pytest.mark.parametrize("dtype", [np.float64, np.complex128])
def test_gradients_agree_with_finite_differences(on_torch, rng, name, dtype):
    parameters = [torch.nn.Parameter(x) for x in inputs(on_torch, rng, dtype)]
    assert torch.autograd.gradcheck(CALLS[name], parameters, fast_mode=True, nondet_tol=1e-12)


@pytest.mark.parametrize("name", ["norm", "cp.norm", "tucker.norm", "cp.normalize"])
def test_gradients_at_zero_are_finite(on_torch, rng, name):
    zeros = [torch.zeros_like(x, requires_grad=True) for x in inputs(on_torch, rng)]
    CALLS[name](*zeros).sum().backward()
    gradients = [x.grad for x in zeros if x.grad is not None]
    assert gradients
    assert all(gradient.isfinite().all() for gradient in gradients)


@pytest.mark.parametrize("build", [cp, tucker])
def test_gradient_of_a_model_norm_at_a_zero_column(on_torch, rng, build):
    x, a, b, c = inputs(on_torch, rng)
    a[:, 0] = 0
    expected = torch.func.grad(lambda a: build(x, a, b, c).to_dense().norm())(a)
    torch.testing.assert_close(
        torch.func.grad(lambda a: nmode.norm(build(x, a, b, c)))(a), expected
    )


@pytest.mark.parametrize("size", [5, 100_001])
@pytest.mark.parametrize("scale", [1e-25, 1, 1e20])
def test_gradient_of_the_norm_at_any_scale(on_torch, rng, scale, size):
    unit = normal(rng, size, np.float32)
    x = on_torch(unit * np.float32(scale)).requires_grad_()
    nmode.norm(x).backward()
    on_torch.assert_close(x.grad, unit / np.linalg.norm(unit), 1e-5)


@every_call
def test_vmap(on_torch, rng, name):
    batch = inputs(on_torch, rng, batch=(2,))
    expected = torch.stack([CALLS[name](*items) for items in zip(*batch, strict=True)])
    torch.testing.assert_close(torch.func.vmap(CALLS[name])(*batch), expected)


@every_call
def test_autocast_keeps_single_precision(on_torch, rng, name):
    given = inputs(on_torch, rng, np.float32)
    with torch.autocast(on_torch.device.type, torch.bfloat16), torch.inference_mode():
        result = CALLS[name](*given)
    torch.testing.assert_close(result, CALLS[name](*given), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["mode_product", "mttkrp", "norm", "inner", "cp.norm"])
def test_bfloat16_is_computed_in_single_precision(on_torch, rng, name):
    halves = [x.bfloat16() for x in inputs(on_torch, rng)]
    torch.testing.assert_close(CALLS[name](*halves), CALLS[name](*[x.float() for x in halves]))


whole_graphs = pytest.mark.skipif(
    torch.__version__ < "2.11", reason="the manual promises this from PyTorch 2.11 on"
)


@whole_graphs
def test_compile_without_a_graph_break(on_torch, rng):
    def everything(*args):
        structure = [nmode.is_symmetric(args[0], (0, 2)), nmode.is_diagonal(args[0])]
        return [call(*args) for call in CALLS.values()], structure

    compiled = torch.compile(everything, fullgraph=True, backend="eager")
    for size in (4, 8000):  # the second is traced with a symbolic size, and takes other paths
        given = inputs(on_torch, rng, size=size)
        results, structure = compiled(*given)
        torch.testing.assert_close(results, everything(*given)[0])
        assert not any(structure)


@pytest.mark.parametrize("order", ["F", "C"])
def test_a_compiled_unfolding_takes_the_mode_as_an_argument(on_torch, rng, order):
    def there_and_back(x, mode):
        return nmode.fold(nmode.unfold(x, mode, order=order), mode, x.shape, order=order)

    torch.compiler.reset()
    compiled = torch.compile(there_and_back, fullgraph=True, backend="eager")
    x = on_torch(normal(rng, (5, 4, 3)))
    assert all(torch.equal(compiled(x, mode), x) for mode in (0, 1, -1))


@whole_graphs
@pytest.mark.parametrize("name", ["norm", "cp.normalize"])
def test_complex_norms_compile(on_torch, rng, name):
    given = inputs(on_torch, rng, np.complex128)
    compiled = torch.compile(CALLS[name], fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(*given), CALLS[name](*given))


@whole_graphs
def test_the_first_call_of_a_process_can_be_compiled():
    code = (
        "import torch, nmode; x = torch.ones(4, 4);"
        "assert torch.compile(nmode.norm, fullgraph=True, backend='eager')(x) == 4"
    )
    subprocess.run(
        [sys.executable, "-c", f"import sys; sys.path[:] = {sys.path}; {code}"], check=True
    )


def test_a_trainable_matrix_does_not_copy_the_tensor(on_torch, rng):
    x, u = on_torch(normal(rng, (20, 30, 40))), on_torch(normal(rng, (5, 30))).requires_grad_()
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        nmode.mode_product(x, u, 1)
    assert [t.data_ptr() for t in saved if t.numel() == x.numel()] == [x.data_ptr()]
