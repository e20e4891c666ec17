import itertools
import resource

import pytest

from xla_data._devices import probe
from xla_data._devices.runtimes import TorchRuntime
from xla_data._doctor import checks as doctor
from xla_data._doctor import trial


def assert_needs_fixing(check, status, words):
    assert check.status == status
    assert words in check.fix


def test_tpu_chips_are_told_from_other_google_devices(tmp_path):
    slots = [("0x1ae0", "0x0063"), ("0x1ae0", "0x0063"), ("0x1ae0", "0x0042"), ("0x8086", "0x0063")]
    for number, (vendor, product) in enumerate(slots):
        (tmp_path / str(number)).mkdir()
        (tmp_path / str(number) / "vendor").write_text(vendor + "\n")
        (tmp_path / str(number) / "device").write_text(product + "\n")
    assert probe.tpu_chips(tmp_path) == 2


def test_versions_must_be_of_one_release():
    assert doctor.versions("2.9.1+cpu", "2.9.0").status == "ok"
    assert_needs_fixing(doctor.versions("2.10.0", "2.9.0"), "failed", "torch==2.9.*")
    assert_needs_fixing(doctor.versions("2.9.0", None), "failed", ".[tpu]")


def test_libtpu_is_needed_only_with_a_tpu(monkeypatch, tmp_path):
    monkeypatch.delenv("TPU_LIBRARY_PATH", raising=False)
    assert_needs_fixing(doctor.libtpu(None, 4), "failed", ".[tpu]")
    assert doctor.libtpu(None, 0).status == "skipped"
    monkeypatch.setenv("TPU_LIBRARY_PATH", str(tmp_path / "gone.so"))
    assert_needs_fixing(doctor.libtpu("0.0.21", 4), "failed", "unset")


@pytest.mark.parametrize(
    ("value", "chips", "right"), [("CPU", 4, "TPU"), ("TPU", 0, "CPU"), ("tpu", 4, "TPU")]
)
def test_pjrt_device_must_match_the_hardware(monkeypatch, value, chips, right):
    monkeypatch.setenv("PJRT_DEVICE", value)
    assert_needs_fixing(doctor.pjrt_device(chips), "failed", f"PJRT_DEVICE={right}")


def test_the_runtime_is_not_started_for_a_tpu_that_is_not_there(monkeypatch):
    monkeypatch.setattr(probe, "tpu_chips", lambda: 0)
    monkeypatch.setattr(trial, "run_trial", lambda *_: pytest.fail("it was started"))
    monkeypatch.setenv("PJRT_DEVICE", "TPU")
    statuses = {check.name: check.status for check in doctor.examine(None, 1, "xla")}
    assert (statuses["PJRT_DEVICE"], statuses["computation"]) == ("failed", "skipped")


def test_a_runtime_that_does_not_answer_is_a_failure():
    devices, computation, *_ = doctor.trial_checks("xla", trial.run_trial("xla", 0.01), 0)
    assert "no answer" in devices.detail
    assert_needs_fixing(devices, "failed", "all hosts at once")
    assert computation.status == "skipped"


def test_a_wrong_result_is_a_failure():
    found = {"devices": ["CPU:0"], "device_count": 1, "sum": 0.0}
    assert [check.status for check in doctor.trial_checks("jax", found, 0)][:2] == ["ok", "failed"]
    assert "4 TPU chips unused" in next(doctor.trial_checks("jax", found, 4)).detail


def test_the_trial_finds_faults_of_the_device(tmp_path):
    class Faulty(TorchRuntime):
        """One row of the first batch arrives as its neighbour, and one of the last is altered."""

        calls = 0

        def gather(self, rows):
            rows, self.calls = super().gather(rows), self.calls + 1
            if self.calls in (1, 17, 33):
                rows[0] = rows[1]
            rows[0] += self.calls == 48
            return rows

    found = {}
    for part in itertools.islice(trial.findings(Faulty(), str(tmp_path)), 4):
        found |= part
    found["step_seconds"], found["devices"] = {"alone": 0.01, "fed": 0.02}, ["TPU:0"]
    *_, samples, resume, rate = doctor.trial_checks("torch", found, 1)
    assert samples.detail == "of 512 samples, 1 missing, 1 repeated, 1 damaged"
    assert (samples.status, resume.status) == ("failed", "failed")
    assert (rate.status, rate.value) == ("warning", 0.5)


def test_debug_variables_are_named(monkeypatch):
    monkeypatch.setenv("XLA_IR_DEBUG", "1")
    monkeypatch.setenv("XLA_HLO_DEBUG", "0")
    assert_needs_fixing(doctor.debug_variables(), "warning", "`unset XLA_IR_DEBUG`")


def test_scarce_resources_are_reported(tmp_path):
    (tmp_path / "file").touch()
    assert_needs_fixing(doctor.cache_space(tmp_path / "file" / "x"), "failed", "XLA_DATA_CACHE")
    assert doctor.cache_space(tmp_path / "new" / "folder").status != "failed"
    assert doctor.shared_memory(tmp_path / "absent").status != "ok"
    assert_needs_fixing(doctor.open_files(1024, resource.RLIM_INFINITY), "warning", "ulimit -n")
    assert_needs_fixing(doctor.open_files(1024, 1024), "warning", "limits.conf")
