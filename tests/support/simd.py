"""A fixture that runs a test once on each code path that this CPU has."""

import pytest

from xla_data._native import _core


@pytest.fixture(scope="module", params=_core.simd_levels())
def each_simd_level(request):
    before = _core.simd_level()
    _core.set_simd_level(request.param)
    yield
    _core.set_simd_level(before)
