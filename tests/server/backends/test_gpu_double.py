"""Holds the stand-ins to NVIDIA's real bindings. It proves names and signatures, no more."""

import enum
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

from testbed import tensorrt_bindings
from testbed.gpu_double import FakeGpu

pytestmark = pytest.mark.extras

ROOT = Path(__file__).parents[3]


def differences(fake, real, path):
    """Yields one entry for each name compared: None where it agrees."""
    for name, member in vars(fake).items():
        made_by_users = name == "__init__" and path.endswith(("Builder", "Runtime", "OnnxParser"))
        if name.startswith("_") and not made_by_users:
            continue
        where, twin = f"{path}.{name}", getattr(real, name, None)
        if twin is None:
            yield f"{where} does not exist"
        elif isinstance(member, enum.EnumType):
            for each in member:
                same = int(getattr(twin, each.name, -1)) == each.value
                yield None if same else f"{where}.{each.name} differs"
        elif inspect.isclass(member):
            yield from differences(member, twin, where)
        elif inspect.isfunction(member):
            own = list(inspect.signature(member).parameters)
            fits = any(
                needed <= len(own) and own == all_[: len(own)] for all_, needed in overloads(twin)
            )
            yield None if fits else f"{where}{own} is not among {list(overloads(twin))}"
        else:
            yield None if inspect.isdatadescriptor(twin) or twin == member else f"{where} differs"


def overloads(function):
    """The parameter names of each, and how many are required. Compiled code has only its text."""
    for text in re.findall(r"^(?:\d\. )?\w+\((.*)\)(?: -> .*)?$", function.__doc__, re.MULTILINE):
        parts = re.sub(r"\[.*?\]|<.*?>", "", text).split(",")
        names = [re.split("[:=]", part)[0].split()[-1] for part in parts if part.strip()]
        yield names, len(names) - sum("=" in part for part in parts)


def check_against_real_tensorrt():
    import tensorrt

    from perfkit_server.backends.tensorrt import instance, library, plans
    from perfkit_server.errors import LoadError

    found = list(differences(FakeGpu(tensorrt.__version__).tensorrt, tensorrt, "tensorrt"))
    assert len(found) > 40
    assert not any(found), list(filter(None, found))
    assert set(plans._DATATYPES) <= set(tensorrt.DataType.__members__)
    assert tuple(tensorrt.Dims((2, -1))) == (2, -1)

    # The subclasses that the backend makes, and the null that a library with no GPU returns.
    real = library.open_library()
    real.logger.log(tensorrt.ILogger.Severity.ERROR, "no driver")
    with pytest.raises(LoadError, match=f"TensorRT {tensorrt.__version__} cannot start: no driver"):
        real.create(tensorrt.Builder)
    allocator = instance._make_allocator(tensorrt, {})
    for name in ("reallocate_output_async", "notify_shape"):
        parameters = ", ".join(inspect.signature(getattr(allocator, name)).parameters)
        assert f"def {name}(self, {parameters})" in tensorrt.IOutputAllocator.__doc__


@pytest.mark.parametrize("version", tensorrt_bindings.VERSIONS)
def test_the_tensorrt_double_matches_the_real_bindings(version):
    script = f"import runpy; runpy.run_path({__file__!r})['check_against_real_tensorrt']()"
    environment = tensorrt_bindings.environment(version)
    subprocess.run([sys.executable, "-c", script], env=environment, cwd=ROOT, check=True)


def test_the_cuda_double_matches_the_real_bindings():
    from cuda.bindings import runtime

    found = list(differences(FakeGpu("11.0").runtime, runtime, "runtime"))
    assert len(found) > 10
    assert list(filter(None, found)) == []


def test_the_comparison_notices_a_wrong_name_and_a_wrong_parameter():
    from cuda.bindings import runtime

    fake = FakeGpu("11.0").runtime
    fake.cudaMallocc = fake.cudaFree = fake.cudaMalloc
    assert len(list(filter(None, differences(fake, runtime, "runtime")))) == 2
