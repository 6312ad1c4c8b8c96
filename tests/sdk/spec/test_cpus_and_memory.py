import pytest

from gardu.errors import InputError
from gardu.spec.loading import build_spec


def spec(**fields):
    return build_spec({"command": "x"} | fields)


@pytest.mark.parametrize(
    ("text", "size_mib"),
    [
        *((text, 16384) for text in ("16GB", "16Gi", "16 GiB", "16g", " 16\u00a0gb ", "16384M")),
        *((text, 1536) for text in ("1.5GB", "1,5 GB")),
        ("512 MiB", 512),
        ("0.1GB", 103),
        ("65536Ki", 64),
        ("2TB", 2**21),
    ],
)
def test_memory_is_read_as_people_write_it_and_reads_back_the_same(text, size_mib):
    found = spec(memory=text)
    assert found.memory_mib == spec(memory=found.memory).memory_mib == size_mib


@pytest.mark.parametrize(("given", "millicpus"), [(4, 4000), ("0,5", 500), ("250m", 250)])
def test_cpus_may_be_a_fraction(given, millicpus):
    assert spec(cpus=given).millicpus == millicpus


@pytest.mark.parametrize(
    ("field", "given", "problem"),
    [
        ("memory", 16, "write 16GB or 16MB"),
        ("memory", "1.024MB", "ambiguous"),
        ("memory", "0GB", "must be from 16 MiB"),
        *(("memory", text, "not an amount of memory") for text in ("-1GB", "16GB+", "", True)),
        *(("cpus", given, "cpus") for given in (0, -1, "nan", "inf", "many", True, "1.000")),
    ],
)
def test_what_is_unclear_is_refused(field, given, problem):
    with pytest.raises(InputError, match=problem):
        spec(**{field: given})
