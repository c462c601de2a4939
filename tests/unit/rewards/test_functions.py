"""Which reward functions are refused before a run starts."""

import pytest

from megatron_rl.rewards.functions import check_function
from megatron_rl.utils.errors import GraderError


def function_taking(tmp_path, parameters):
    (tmp_path / "mine.py").write_text(f"def reward({parameters}):\n    return 1.0\n")
    return f"{tmp_path}/mine.py:reward"


@pytest.mark.parametrize(
    "parameters",
    [
        "data_source, solution_str, ground_truth=None, extra_info=None",
        "data_sources, solution_strs, ground_truths=None, **kwargs",
        "prompts, completions, **kwargs",
        "completions, answer=None, **kwargs",
        "completions, **kwargs",
    ],
)
def test_a_function_for_trl_or_verl_is_refused(tmp_path, parameters):
    with pytest.raises(GraderError, match="how to wrap one that was written for TRL or verl"):
        check_function(function_taking(tmp_path, parameters))


@pytest.mark.parametrize(
    "parameters",
    ["solution_str, row", "completions, example", "completions, row, **kwargs", "text, row, data_source=None", "*args"],
)
def test_a_function_that_only_borrows_a_name_is_not(tmp_path, parameters):
    check_function(function_taking(tmp_path, parameters))
