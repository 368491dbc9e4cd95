import itertools

import numpy as np
import pytest

import numfmt as nf
from tests.formats.test_rounding import MODES, gfloat
from tests.support import assert_same_floats

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
gfloat_formats = pytest.importorskip("gfloat.formats")
INFOS = {
    info.name: info
    for info in itertools.starmap(
        gfloat_formats.format_info_p3109,
        [
            (width, precision, signedness, domain)
            for width in range(3, 17)
            for precision in range(1, width + 1)
            for signedness in gfloat.Signedness
            for domain in gfloat.Domain
        ],
    )
}
HELD = [name for name, info in INFOS.items() if info.expBits <= 8]
IN_CI = "p3109_k8p3se", "p3109_k8p1ue", "p3109_k4p2uf", "p3109_k11p3sf"
ROUNDED = [name for name in HELD if INFOS[name].k <= 8 or INFOS[name].expBits == 8]


def test_the_formats_that_float32_holds_have_their_range_and_the_rest_are_refused():
    for name, info in INFOS.items():
        if name in HELD:
            fmt = nf.get_format(name)
            assert (fmt.name, fmt.bits, fmt.min, fmt.max) == (name, info.k, info.min, info.max)
        else:
            with pytest.raises(ValueError, match="float32 cannot hold"):
                nf.get_format(name)


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.thorough] * (n not in IN_CI)) for n in ROUNDED]
)
def test_codes_and_modes_agree_with_gfloat(name):
    info = INFOS[name]
    codes = np.arange(2**info.k)
    values = gfloat.decode_ndarray(info, codes)
    assert_same_floats(nf.decode(codes, name), values)
    np.testing.assert_array_equal(nf.encode(np.float32(values), name, saturate=False), codes)

    finite = np.unique(np.abs(values[np.isfinite(values)]))
    finite = np.r_[finite, finite[-1] + np.diff(finite[-2:]) * [1, 2], 3e38]
    points = np.r_[finite, (finite[1:] + finite[:-1]) / 2].astype(np.float32)
    x = np.r_[points, np.nextafter(points, 0), np.nextafter(points, np.inf), np.inf, np.nan]
    x = np.float32(np.r_[x, -x] if info.is_signed else x)
    for mode, saturate in itertools.product(MODES, (True, False)):
        expected = gfloat.round_ndarray(info, x.astype(np.float64), MODES[mode], saturate)
        encoded = nf.encode(x, name, mode, saturate)
        np.testing.assert_array_equal(encoded, gfloat.encode_ndarray(info, expected))
