"""Checks that a machine is ready to train. Each check that does not pass says how to fix it."""

import os
import platform
import resource
import shutil
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any, Literal

from xla_data._devices import probe
from xla_data._doctor import trial
from xla_data._errors import XlaDataError
from xla_data._native import _core
from xla_data._storage.file_cache import cache_root
from xla_data._storage.files import normalize
from xla_data._storage.store import Storage

GB = 10**9
_INSTALL = 'In the xla_data folder, run `pip install ".[tpu]"` (".[xla]" without a TPU).'
_NO_DEVICE = (
    "Check --runtime, and PJRT_DEVICE or JAX_PLATFORMS. A TPU serves one process at a time, so "
    "stop any other (`sudo lsof /dev/accel* /dev/vfio/*`). On a slice, run all hosts at once."
)
_BROKEN = "Unset XLA_FLAGS and LIBTPU_INIT_ARGS. If it still fails, reinstall the runtime."
_REPORT = "Do not train with this setup. Report it, with the output of `xla-data doctor --json`."
_PACKAGES = ("torch", "torch-tpu", "jax", "torchax")
_OFF = ("", "0", "false")
_SLOW_VARIABLES = (
    "PT_XLA_DEBUG",
    "PT_XLA_DEBUG_LEVEL",
    "XLA_HLO_DEBUG",
    "XLA_IR_DEBUG",
    "XLA_METRICS_FILE",
    "XLA_SAVE_HLO_FILE",
    "XLA_SAVE_TENSORS_FILE",
    "XLA_SYNC_WAIT",
    "XLA_USE_EAGER_DEBUG_MODE",
    "TF_CPP_VMODULE",
)


@dataclass(frozen=True)
class Check:
    name: str
    status: Literal["ok", "warning", "failed", "skipped"]
    detail: str
    fix: str | None = None
    value: float | None = None


_Verdict = tuple[Any, ...]
"""The fields of a `Check` after its name."""


def examine(bucket: str | None, timeout: float, runtime: str | None = None) -> Iterator[Check]:
    chips, runtime = probe.tpu_chips(), runtime or probe.installed_runtime()
    library = libtpu(_installed("libtpu") or _installed("libtpu-nightly"), chips)
    if runtime == "xla":
        setup = [
            versions(_installed("torch"), _installed("torch_xla")),
            library,
            pjrt_device(chips),
        ]
    else:
        found = [f"{name} {version}" for name in _PACKAGES if (version := _installed(name))]
        setup = [Check("versions", "ok", ", ".join(found)), library]
    yield from setup
    if any(check.status == "failed" for check in setup):
        # Started without its hardware, libtpu spends minutes asking for a metadata server.
        yield from (Check(name, "skipped", "needs the checks above to pass") for name in _TRIAL)
    else:
        yield from trial_checks(runtime, trial.run_trial(runtime, timeout), chips)
    yield debug_variables()
    yield native_core()
    yield cache_space(cache_root())
    yield shared_memory(Path("/dev/shm"))
    yield open_files(*resource.getrlimit(resource.RLIMIT_NOFILE))
    if bucket is not None:
        yield bucket_access(bucket)


def _installed(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def versions(torch: str | None, torch_xla: str | None) -> Check:
    if torch_xla is None:
        detail = f"torch {torch}; torch_xla is not installed, so there is no XLA device"
        return Check("versions", "failed", detail, _INSTALL)
    detail = f"torch {torch}, torch_xla {torch_xla}"
    series = torch_xla.split(".")[:2]
    if (torch or "").split(".")[:2] != series:
        fix = f'They must be of one release: run `pip install "torch=={".".join(series)}.*"`.'
        return Check("versions", "failed", detail, fix)
    return Check("versions", "ok", detail)


def libtpu(version: str | None, chips: int) -> Check:
    if path := os.environ.get("TPU_LIBRARY_PATH"):
        if os.path.isfile(path):
            return Check("libtpu", "ok", f"TPU_LIBRARY_PATH={path}")
        detail = f"TPU_LIBRARY_PATH names {path}, which does not exist"
        return Check("libtpu", "failed", detail, "Run `unset TPU_LIBRARY_PATH`.")
    if version is not None:
        return Check("libtpu", "ok", f"libtpu {version}")
    if chips:
        return Check("libtpu", "failed", f"{chips} TPU chips, but no libtpu", _INSTALL)
    return Check("libtpu", "skipped", "not installed, and this machine has no TPU")


def pjrt_device(chips: int) -> Check:
    name, value = "PJRT_DEVICE", os.environ.get("PJRT_DEVICE")
    right = f"Run `export PJRT_DEVICE={'TPU' if chips else 'CPU'}`."
    if value is None:
        return Check(name, "ok", f"unset; torch_xla will choose {'TPU' if chips else 'CPU'}")
    kind = value.upper().split("_")[0]
    if kind == "TPU" and not chips:
        return Check(name, "failed", f"{value}, but this machine has no TPU chip", right)
    if not value or (kind in ("TPU", "CPU") and value != value.upper()):
        return Check(name, "failed", f"{value!r} names no device; names are upper case", right)
    if chips and kind != "TPU":
        return Check(name, "failed", f"{value}, which leaves {chips} TPU chips unused", right)
    return Check(name, "ok", value)


def trial_checks(runtime: str, found: dict[str, Any], chips: int) -> Iterator[Check]:
    """The first finding that the trial did not reach has failed, and the rest are skipped."""
    stopped = False
    for name, (key, judge) in _TRIAL.items():
        if key in found:
            yield Check(name, *judge({**found, "runtime": runtime, "chips": chips}))
        elif stopped:
            yield Check(name, "skipped", "needs the checks above to pass")
        else:
            stopped = True
            fix = _NO_DEVICE if name == "devices" else f"Raise --timeout if time ran out. {_BROKEN}"
            yield Check(name, "failed", found.get("error", "the trial gave no answer"), fix)


def _devices(found: dict[str, Any]) -> _Verdict:
    local = found["devices"]
    detail = f"{found['runtime']}: {', '.join(local)}; {found['device_count']} in the whole job"
    if found["chips"] and local[0].startswith("CPU"):
        fix = f"Install JAX's or TorchTPU's TPU packages and unset JAX_PLATFORMS. Or: {_INSTALL}"
        return "failed", f"{detail}, which leaves {found['chips']} TPU chips unused", fix
    return "ok", detail


def _computation(found: dict[str, Any]) -> _Verdict:
    if found["sum"] == trial.PRODUCT_SUM:
        return "ok", "a matrix product gave the right result"
    return "failed", f"a matrix product gave {found['sum']}", _BROKEN


def _samples(found: dict[str, Any]) -> _Verdict:
    counts = found["samples"]
    faults = [f"{counts[n]:,} {n}" for n in ("missing", "repeated", "damaged") if counts[n]]
    if faults:
        return "failed", f"of {counts['written']:,} samples, {', '.join(faults)}", _REPORT
    return "ok", f"each of {counts['written']:,} reached the devices once and intact"


def _resume(found: dict[str, Any]) -> _Verdict:
    detail = f"a new loader, resumed after step {trial.RESUME_AT}, gave"
    if found["resumed"]:
        return "ok", f"{detail} the same batches"
    return "failed", f"{detail} other batches", _REPORT


def _rate(found: dict[str, Any]) -> _Verdict:
    alone, fed = found["step_seconds"]["alone"], found["step_seconds"]["fed"]
    kept = min(1.0, alone / fed)
    detail = f"the loader keeps {kept:.0%} of the device's rate, on a step of {1e3 * alone:.1f} ms"
    if found["devices"][0].startswith("CPU"):
        return "ok", f"{detail}; here they share the CPU", None, kept
    if kept < 0.9:
        fix = "Stop other work on this host, then run `xla-data bench` to see where time goes."
        return "warning", detail, fix, kept
    return "ok", detail, None, kept


_TRIAL = {
    "devices": ("devices", _devices),
    "computation": ("sum", _computation),
    "samples": ("samples", _samples),
    "resume": ("resumed", _resume),
    "rate": ("step_seconds", _rate),
}


def debug_variables() -> Check:
    found = [name for name in _SLOW_VARIABLES if os.environ.get(name, "").lower() not in _OFF]
    if "--xla_dump_to" in os.environ.get("XLA_FLAGS", ""):
        found.append("XLA_FLAGS")
    if not found:
        return Check("debug variables", "ok", "none set")
    detail = f"these slow training: {', '.join(found)}"
    return Check("debug variables", "warning", detail, f"Run `unset {' '.join(found)}`.")


def native_core() -> Check:
    level = _core.simd_level()
    if level == "portable" and platform.machine() == "x86_64":
        fix = "Parsing is slower so. Use a machine type whose CPU has AVX2."
        return Check("native core", "warning", "loaded, with no SIMD", fix)
    return Check("native core", "ok", f"loaded, SIMD level {level}")


def cache_space(folder: Path) -> Check:
    fix = "Set XLA_DATA_CACHE to a writable folder on a larger disk."
    existing = next(path for path in (folder, *folder.absolute().parents) if os.path.exists(path))
    try:
        with tempfile.TemporaryFile(dir=existing):
            free = shutil.disk_usage(existing).free
    except OSError as error:
        return Check("cache space", "failed", f"{folder} is not writable: {error.strerror}", fix)
    detail = f"{free / GB:,.1f} GB free for {folder}"
    if free < 10 * GB:
        return Check("cache space", "warning", detail, fix)
    return Check("cache space", "ok", detail)


def shared_memory(folder: Path) -> Check:
    if sys.platform != "linux":
        return Check("shared memory", "skipped", "only Linux limits it")
    free = shutil.disk_usage(folder).free if folder.is_dir() else 0
    detail = f"{free / GB:,.2f} GB free in {folder}"
    if free >= GB:
        return Check("shared memory", "ok", detail)
    fix = (
        "The workers of torch's own DataLoader pass batches through it. Start the container with "
        f"`--shm-size=16g`, or run `sudo mount -o remount,size=16G {folder}`."
    )
    return Check("shared memory", "warning", detail, fix)


def open_files(soft: int, hard: int) -> Check:
    unlimited = resource.RLIM_INFINITY
    if soft == unlimited or soft >= 4096:
        return Check("open files", "ok", "no limit" if soft == unlimited else f"limit {soft:,}")
    if hard == unlimited or hard >= 4096:
        fix = f"Run `ulimit -n {65536 if hard == unlimited else min(hard, 65536)}` before training."
    else:
        fix = "Raise nofile in /etc/security/limits.conf, or pass docker `--ulimit nofile=65536`."
    return Check("open files", "warning", f"limit {soft:,}, which many shards will reach", fix)


def bucket_access(bucket: str) -> Check:
    """Lists the place and reads from its first file. It writes nothing."""
    url = bucket if "://" in bucket or os.path.exists(bucket) else f"gs://{bucket}"
    storage = Storage({"deadline": 15})
    try:
        files, folders = storage.glob(f"{normalize(url).rstrip('/')}/*")
        if not files and not folders and "/" in url.rstrip("/").rpartition("://")[2]:
            files, folders = storage.glob(url)  # a file or a pattern, rather than a folder
        while not files and folders:
            files, folders = storage.glob(f"{folders.pop(0).rstrip('/')}/*")
        if not files and storage.has_bucket(url):
            detail = "the bucket can be listed, but no file was found there"
            return Check("bucket", "warning", detail, "Check the name.")
        if not files:
            return Check("bucket", "failed", "no such bucket or file", "Check the name.")
        storage.read(files[0], 0, min(files[0].size, 1024))
    except XlaDataError as error:
        fix = (
            "Check the name, and give this VM's service account roles/storage.objectViewer on the "
            "bucket; off Google Cloud, run `gcloud auth application-default login`."
        )
        return Check("bucket", "failed", str(error), fix)
    return Check("bucket", "ok", f"listed, and read from {files[0].url}")
