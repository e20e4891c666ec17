from tests.support.fresh import run_python


def test_importing_loads_nothing_heavy_or_optional():
    heavy = {
        "torch_xla",
        "jax",
        "torchax",
        "gcsfs",
        "ray",
        "tensorflow",
        "tfrecord",
        "PIL",
        "simplejpeg",
    }
    loaded = run_python("-c", "import sys, xla_data; print(*sys.modules)").stdout.split()
    assert "torch" in loaded
    assert not heavy & set(loaded)
