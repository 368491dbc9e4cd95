import sys
import types

import pytest

from numfmt.bench import hardware
from numfmt.bench.serving import verdict


def row(scheme, size, rate, spread):
    phase = {"tokens_per_second": rate, "quartiles": [rate - spread, rate + spread]}
    return {"scheme": scheme, "batch": 1, "weight_bytes": size, "prefill": phase, "decode": phase}


@pytest.mark.parametrize(
    ("size", "rate", "spread", "buys"),
    [(30, 20, 1, "both"), (30, 12, 3, "footprint"), (100, 20, 1, "speed"), (100, 9, 1, "neither")],
)
def test_speed_counts_only_beyond_the_spread(size, rate, spread, buys):
    assert verdict("q", [row("bf16", 100, 10, 1), row("q", size, rate, spread)])["buys"] == buys


def test_rapl_is_read_across_a_wrap_and_never_guessed(tmp_path, monkeypatch):
    monkeypatch.setattr(hardware, "POWERCAP", tmp_path)
    assert hardware.energy_meter() is None
    for zone, name in ("intel-rapl:0", "package-0"), ("intel-rapl:0:0", "core"):
        (tmp_path / zone).mkdir()
        for file, text in {
            "name": name,
            "energy_uj": 9_000_000,
            "max_energy_range_uj": 10**7,
        }.items():
            (tmp_path / zone / file).write_text(f"{text}\n")
    joules = hardware.energy_meter().start()
    for counter in tmp_path.glob("*/energy_uj"):
        counter.write_text("2000000\n")
    assert joules() == 3


def test_nvml_finds_the_card_by_its_pci_address(monkeypatch):
    def address_of(buffer, _, device):
        buffer.value = [b"0000:C1:00.0", b"0000:01:00.0"][device.value]
        return 0

    cuda = types.SimpleNamespace(cuDeviceGet=lambda *_: 0, cuDeviceGetPCIBusId=address_of)
    # NVML's first card would be the one with the lower address.
    readings = {b"0000:01:00.0": iter([0, 0, 0]), b"0000:C1:00.0": iter([0, 1000, 3500])}
    nvml = types.SimpleNamespace(
        nvmlInit=lambda: None,
        nvmlDeviceGetHandleByPciBusId=readings.get,
        nvmlDeviceGetTotalEnergyConsumption=next,
    )
    monkeypatch.setitem(sys.modules, "pynvml", nvml)
    monkeypatch.setattr(hardware.ctypes, "CDLL", lambda _: cuda)
    assert hardware._nvml().start()() == 2.5
