"""Every test here runs on the reference server and, under the interop marker, on real Triton.

Both get the same repository and must meet the same expectations. The few places where they are
meant to differ are in test_differences.py.
"""

import pytest

from testbed import reference, triton
from testbed.server_models import LOADED_AT_START, write_repository


@pytest.fixture(
    scope="package", params=["reference", pytest.param("triton", marks=pytest.mark.interop)]
)
def server(request, tmp_path_factory):
    repository = tmp_path_factory.mktemp("conformance") / "models"
    write_repository(repository)
    if request.param == "triton":
        models = [f"--load-model={name}" for name in LOADED_AT_START]
        serving = triton.serve(repository, "--model-control-mode=explicit", *models)
    else:
        models = [f"--model={name}" for name in LOADED_AT_START]
        serving = reference.serve("--model-repository", repository, *models)
    with serving as running:
        running.kind = request.param
        yield running
