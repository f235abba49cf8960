"""Writes log lines in Triton's formats, for the doctor's tests and benchmark."""

PLAN_ERROR = (
    "6: The engine plan file is not compatible with this version of TensorRT, "
    "expecting library version 8.6.1.6 got 10.0.1.6, please rebuild."
)


def stamp(at_s=0.0, level="I", source="server.cc"):
    minutes, seconds = divmod(at_s, 60)
    hours, minutes = divmod(int(minutes), 60)
    return (
        f"{level}03{1 + hours // 24:02} {hours % 24:02}:{minutes:02}:{seconds:09.6f} 1 {source}:42]"
    )


def prepared(at_s, shape, model="net", address=1, recent=False, datatype="UINT8", priority=0):
    whole, item = (",".join(map(str, dims)) for dims in (shape, shape[1:]))
    tensor = (
        f"[0x0x{address:x}] input: images, type: {datatype}, original shape: [{whole}], "
        f"batch + shape: [{whole}], shape: [{item}]"
    )
    lines = [
        f"prepared: [0x0x{address:x}] request id: {address:x}, model: {model}, "
        "requested version: -1, actual version: 1, flags: 0x0, correlation id: 0, "
        f"batch size: {shape[0]}, priority: {priority}, timeout (us): 0",
        *("original inputs:", tensor, "override inputs:", "inputs:", tensor),
        *("original requested outputs:", "requested outputs:", "scores", ""),
    ]
    text = '"' + "\\n".join(lines) + '"' if recent else "\n".join(lines)
    return f"{stamp(at_s, source='infer_request.cc')} {text}\n"


def executing(at_s, count=1, model="net", instance=None):
    head = stamp(at_s, source="backend.cc")
    return f"{head} model {model}, instance {instance or model}, executing {count} requests\n"


def responded(at_s, rows):
    return f"{stamp(at_s)} add response output: output: scores, type: FP32, shape: [{rows},10]\n"


def released(at_s, count=1, model="net"):
    head = stamp(at_s, source="backend.cc")
    return f"{head} TRITONBACKEND_ModelExecute: model {model} released {count} requests\n"


def verbose_request(at_s, shape, address=1, recent=False):
    """All that one healthy request leaves in the log."""
    head = stamp(at_s)
    states = ("INITIALIZED to PENDING", "PENDING to EXECUTING") if recent else ()
    return "".join(
        [
            f"{head} Process for ModelInferHandler, rpc_ok=1, 0 step START\n",
            f"{head} New request handler for ModelInferHandler, 0\n",
            prepared(at_s, shape, address=address, recent=recent),
            *(f'{head} "[request id: {address:x}] Setting state from {x}"\n' for x in states),
            executing(at_s),
            responded(at_s, shape[0]),
            f"{head} GRPC: using buffer for 'scores', size: 40, addr: 0x{address:x}\n",
            f"{head} ModelInferHandler::InferResponseComplete, 0 step ISSUED\n",
            f"{head} GRPC free: size 40, addr 0x{address:x}\n",
            released(at_s),
            f"{head} Done for ModelInferHandler, 0\n",
        ]
    )
