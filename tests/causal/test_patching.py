from dataclasses import replace

import numpy as np
import pytest
import tiny
from tiny import CASES, close

import workbench as wb

CASE = CASES[0]
SITES = {"residual": "hook_resid_pre", "attention": "hook_attn_out", "mlp": "hook_mlp_out", "heads": "attn.hook_z"}


@pytest.mark.parametrize("over", SITES)
def test_a_sweep_equals_one_patch_at_a_time(model, over):
    result = wb.patch(model, CASE, over=over)
    for layer in range(3):
        site = f"blocks.{layer}.{SITES[over]}"
        with model.record(site) as donor:
            close(result.counterfactual, tiny.margins(model, [replace(CASE, prompt=CASE.counterfactual)]))
        for column in range(len(result.columns))[-8:]:
            where = np.s_[:, :, column] if over == "heads" else np.s_[:, column]

            def copy(x, where=where, source=donor[site]):
                x[where] = source[where]

            with model.edit(site, copy):
                close(result.baseline + result.changes[:, layer, column], tiny.margins(model, [CASE]))


def test_cases_line_up_at_their_ends_and_opposite_gaps_do_not_cancel(llama):
    there = wb.Case("1 2 3", " a", " the", counterfactual="1 7 3")
    back = replace(there, prompt=there.counterfactual, counterfactual=there.prompt)
    longer = replace(there, prompt="551 2 3", counterfactual="551 7 3")
    result = wb.patch(llama, [there, back, longer])
    assert np.isnan(result.changes[:2, :, :2]).all()
    close(result.recovered[0], [float(token == "2") for token in result.columns], 1e-3)


@pytest.mark.parametrize(
    ("counterfactual", "message"),
    [(None, "has none"), ("Short", "reword one"), (CASE.prompt, "identical to the prompt")],
)
def test_bad_counterfactuals_name_the_case(llama, counterfactual, message):
    with pytest.raises(wb.WorkbenchError, match=f"Case 2: .*{message}"):
        wb.patch(llama, [CASE, replace(CASE, counterfactual=counterfactual)])
