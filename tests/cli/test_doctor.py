"""Tests of `s2anet doctor`."""

from s2anet.ops.native import Kernels


def test_doctor_prints_versions_and_backends(s2anet):
    status, output = s2anet("doctor")
    assert status == 0 and "mmdet 3.3" in output
    assert "compiled CPU kernels" in output and output.count(" ok ") >= 6


def test_doctor_incorrect_kernel_fails(s2anet, monkeypatch):
    monkeypatch.setattr(Kernels, "scatter", lambda *arguments: None)
    status, output = s2anet("doctor")
    failures = output.rpartition("incorrect results: ")[2].strip().split("; ")
    assert status == 1 and failures[0] == "sampling, backward on cpu"
    assert all(other.startswith("sampling, backward on cuda:") for other in failures[1:])


def test_doctor_reference_backend_prints_reason(s2anet, monkeypatch):
    monkeypatch.setenv("S2ANET_KERNELS", "reference")
    status, output = s2anet("doctor")
    assert status == 0 and "PyTorch reference implementation\n  S2ANET_KERNELS" in output
