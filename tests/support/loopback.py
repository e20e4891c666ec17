"""Settings that keep the libraries under test from contacting anything but this machine."""

import os

SETTINGS = {
    "PJRT_DEVICE": "CPU",
    "TPU_SKIP_MDS_QUERY": "1",
    "NO_GCE_CHECK": "true",
    "GCSFS_NO_TELEMETRY": "1",
    "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
    # A closed port, until a fixture points it at a server of its own.
    "STORAGE_EMULATOR_HOST": "http://127.0.0.1:9",
    "RAY_USAGE_STATS_ENABLED": "0",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "JAX_PLATFORMS": "cpu",
    "HF_DATASETS_OFFLINE": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "TF_CPP_MIN_LOG_LEVEL": "2",
}


def stay_on_loopback():
    """Call this before importing torch_xla, gcsfs or Ray. Child processes inherit it."""
    os.environ.update(SETTINGS)
