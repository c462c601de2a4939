"""The trainer uses its Triton kernels only if Triton will find a C compiler."""

import pytest

from megatron_rl.actor import triton_kernels


@pytest.mark.parametrize("compiler", ["no-such-compiler", ""])
def test_triton_is_left_out_if_cc_names_no_program(monkeypatch, compiler):
    """Triton takes `CC` whenever it is set, and does not fall back on gcc."""
    monkeypatch.setattr(triton_kernels, "find_spec", lambda name: True)
    monkeypatch.setattr(triton_kernels.Path, "exists", lambda path: True)
    monkeypatch.setenv("CC", "sh")
    assert triton_kernels._can_compile.__wrapped__()
    monkeypatch.setenv("CC", compiler)
    assert not triton_kernels._can_compile.__wrapped__()
