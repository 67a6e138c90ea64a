import pytest

from aios_ray.gpus import find_gpu


@pytest.mark.parametrize(
    ("name", "gibibytes", "teraflops"),
    [
        ("NVIDIA H100 80GB HBM3", 80, 989),
        ("H100", 80, 989),
        ("NVIDIA H100 PCIe", 80, 756),
        ("NVIDIA A100-SXM4-80GB", 80, 312),
        ("NVIDIA L40S", 48, 362),
        ("NVIDIA L4", 24, 121),
    ],
)
def test_torch_s_names_and_ray_s_are_known(name, gibibytes, teraflops):
    assert find_gpu(name) == (gibibytes << 30, teraflops * 1e12)


@pytest.mark.parametrize("name", ["NVIDIA L40", "NVIDIA RTX A1000", "Quadro T400", "Some other GPU"])
def test_a_name_that_only_starts_alike_is_unknown(name):
    assert find_gpu(name) is None
