import numpy as np
import pytest
import tiny
import torch
from tiny import TEXT, close

import workbench as wb
from workbench.measure.windows import take
from workbench.model.families import Anatomy, matrix
from workbench.model.weights import fingerprint
from workbench.studies.pruning.calibration import Calibration
from workbench.studies.pruning.sparsity import sparsegpt

SHORT = {"calibration": TEXT, "calibration_tokens": 1000}


@pytest.mark.parametrize(
    ("method", "sparsity"), [("sparsegpt", 0.5), ("sparsegpt", "2:4"), ("wanda", "2:4"), ("magnitude", 0.75)]
)
def test_the_pattern_is_exact_and_the_source_untouched(model, method, sparsity):
    before = fingerprint(model)
    sparse = wb.sparsify(model, sparsity, method=method, **SHORT)
    for weight in (matrix(m) for layer in range(3) for group in Anatomy(sparse.hf).linears(layer) for m in group):
        if sparsity == "2:4":
            assert ((weight == 0).unflatten(1, (-1, 4)).sum(2) == 2).all()
        else:
            assert (weight == 0).float().mean() == sparsity
    assert fingerprint(model) == before and sparse.n_parameters == model.n_parameters
    assert torch.equal(Anatomy(sparse.hf).head.weight, Anatomy(model.hf).head.weight)


@pytest.mark.parametrize("sparsity", [0.4, "2:4"])
def test_sparsegpt_equals_the_brain_surgeon_one_weight_at_a_time(sparsity):
    rng = np.random.default_rng(0)
    inputs, weight = rng.normal(size=(400, 136)) + rng.normal(size=(400, 1)), rng.normal(size=(3, 136))
    gram = inputs.T @ inputs
    root = torch.tensor(np.linalg.cholesky(np.linalg.inv(gram)).T).float()
    found = sparsegpt(torch.tensor(weight), root, sparsity).numpy()
    scale = np.array([np.linalg.inv(gram[i:, i:])[0, 0] for i in range(136)])
    for i in range(136):
        if sparsity == "2:4" and i % 4 == 0:
            costs = weight[:, i : i + 4] ** 2 / scale[i : i + 4]
            assert ((costs < np.median(costs, axis=1, keepdims=True)) == (found[:, i : i + 4] == 0)).all()
        later = np.linalg.inv(gram[i:, i:])[0]
        weight[:, i:] -= np.outer(weight[:, i] * (found[:, i] == 0) / later[0], later)
    close(found, weight)


def test_wanda_drops_the_least_weight_times_input_in_each_row(llama):
    seen, windows = [], take(Calibration(llama, TEXT, 0).windows(), 1000)  # sampled before the hook can see it
    with torch.no_grad(), Anatomy(llama.hf).down[0].register_forward_pre_hook(lambda _, args: seen.append(args[0][0])):
        for window in windows:
            llama.hf(torch.tensor([window.ids]))
    scores = matrix(Anatomy(llama.hf).down[0]).abs() * torch.cat(seen).norm(dim=0)
    zeros = matrix(Anatomy(wb.sparsify(llama, method="wanda", **SHORT).hf).down[0]) == 0
    assert torch.equal(zeros, scores <= scores.median(1, keepdim=True).values)


def test_sparsegpt_stays_closer_than_magnitude(llama):
    models = {method: wb.sparsify(llama, method=method, **SHORT) for method in ("sparsegpt", "magnitude")}
    found = wb.compare({"dense": llama, **models}, tiny.OTHER_TEXT, speed_rounds=0)
    assert found["sparsegpt"].kl < found["magnitude"].kl


def test_bad_input(llama):
    for sparsity in (0, 1, 50, "4:8", None):
        with pytest.raises(wb.WorkbenchError, match="sparsity"):
            wb.sparsify(llama, sparsity)
    with pytest.raises(wb.WorkbenchError, match="4 divides"):
        wb.sparsify(tiny.build(intermediate_size=50), "2:4")
    with pytest.raises(wb.WorkbenchError, match="Too little"):
        wb.sparsify(llama, calibration="Too short.")
