import pytest

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(("fault", "verdict"), [("null", "pass"), ("swap-rows=5%", "fail")])
def test_answers_in_cuda_shared_memory_are_checked(needs, perfkit_run, fault, verdict):
    needs("harness", "cuda.bindings", "onnx", "onnxruntime")
    keys = {"transport__tensors": "cuda_shared_memory", "target__fault": fault}
    ended, _ = perfkit_run("mixed_shapes", "--duration", "3s", **keys)
    assert ended.returncode == (verdict == "fail")
    assert ("crosstalk" in ended.stdout) == (verdict == "fail")
