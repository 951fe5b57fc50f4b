"""The control flow of scripts/gpu_check.py."""

import gpu_check
from device_rates import DeviceRates


def test_failed_workload_is_reported_and_later_workloads_run(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(gpu_check, "check_variates", lambda: 0.0)
    monkeypatch.setattr(gpu_check, "measure_device_rates", lambda: DeviceRates(1e9, 1e9))
    options = ["--directory", str(tmp_path), "--chains", "64"]
    assert gpu_check.main(["asia", "--prepare", *options]) == 0
    assert gpu_check.main(["asia", *options]) == 0
    assert "| asia | 512 |" in capsys.readouterr().out  # A query runs at least 512 chains on a CPU.

    assert gpu_check.main(["child", "asia", *options]) == 1
    output = capsys.readouterr().out
    assert "| child | 64 | failed: FileNotFoundError |" in output
    assert "| asia | 512 |" in output
    assert "FAILED: child." in output
