"""The server as a process: flags, exits, the drain, and what it leaves behind."""

import json
import os
import signal
import socket
import subprocess
import sys

import psutil
import pytest

from perfkit.cli.serve import command
from perfkit_server import faults, options
from testbed import reference
from testbed.server_clients import Client, floats, metric, plain_http, refusal, wait_for
from testbed.server_models import PROBE, held, probe_config
from testbed.triton import free_ports, write_model

PERFKIT_SERVE = [sys.executable, "-m", "perfkit", "serve"]


@pytest.fixture
def repository(tmp_path):
    write_model(tmp_path / "modèles", "m", probe_config(), PROBE + '\n    print("noise")\n')
    return tmp_path / "modèles"


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--model=ecko"], "there is no built-in model 'ecko'. Did you mean 'echo'?"),
        (["--model=echo", "--model-option=speed=1"], "'speed' is not an option of echo"),
        (["--model=echo", "--model-option=instances=0"], "from 1 to 64"),
        (["--fault=swap"], "Did you mean 'swap-rows'?"),
        (["--http-port=70000"], "not a whole number from 0 to 65535"),
        (["--model-repository=no\x1b[2Jwhere"], "no\\x1b[2Jwhere: cannot be read"),
    ],
)
def test_bad_usage_is_one_line_and_exit_code_2(flags, message, tmp_path):
    result = subprocess.run(
        [*PERFKIT_SERVE, *reference.ANY_PORTS, *flags],
        capture_output=True,
        text=True,
        env=os.environ | {"TMPDIR": str(tmp_path)},
    )
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert message in result.stderr and not list(tmp_path.glob("perfkit*"))


def test_a_busy_port_is_named():
    refused = pytest.raises(RuntimeError, match="Choose another with --grpc-port")
    with socket.create_server(("127.0.0.1", 0)) as taken, refused:
        reference.serve(f"--grpc-port={taken.getsockname()[1]}").__enter__()


def test_perfkit_serve_offers_the_servers_flags_defaults_and_faults():
    own = {a.option_strings[-1]: a.default for a in options.parser()._actions}
    offered = {each.opts[0]: each.help for each in command.params if each.name != "debug"}
    assert offered.keys() == own.keys() - {"--help", "--managed"}
    assert all(f"[default: {own[flag]}]" in text for flag, text in offered.items() if own[flag])
    assert all(name in offered["--fault"] for name in faults.NAMES)


def test_perfkit_serve_binds_loopback_says_what_it_runs_on_and_ends_at_ctrl_c():
    port = free_ports(1)[0]
    flags = [*reference.ANY_PORTS, f"--http-port={port}", "--model=echo"]
    with subprocess.Popen([*PERFKIT_SERVE, *flags], stderr=subprocess.PIPE, text=True) as server:
        try:
            lines = [server.stderr.readline()]
            while lines[-1] and "Started Metrics" not in lines[-1]:
                lines.append(server.stderr.readline())
            listening = [each.laddr for each in psutil.Process(server.pid).net_connections("tcp")]
        finally:
            server.send_signal(signal.SIGINT)
        assert "Traceback" not in server.stderr.read() and server.wait() == 130
    assert {each.ip for each in listening} == {"127.0.0.1"} and ("127.0.0.1", port) in listening
    assert any("model echo version 1 runs on " in line for line in lines)


def test_sigterm_finishes_what_is_in_flight_and_refuses_the_rest(repository):
    with reference.serve("--model-repository", repository) as server:
        children = psutil.Process(server.process.pid).children(recursive=True)
        with Client(server, "http") as http, Client(server, "grpc") as grpc:
            with held(http, "m") as enqueue:
                queued = [enqueue({"x": floats(1, 2)}), grpc.start("m", {"x": floats(1, 2)})]
                wait_for(lambda: metric(server, "nv_inference_pending_request_count") == 2)
                server.process.terminate()
                wait_for(lambda: not grpc.stock.is_server_ready())
                assert http.stock.is_server_live()
                refused = refusal(grpc.infer, "m", {"x": floats(1, 2)})
            assert refused == ("UNAVAILABLE", "Server is stopping")
            assert [each.result().as_numpy("y").tolist() for each in queued] == [[[0, 1]]] * 2
        assert server.process.wait(30) == 0
        assert server.process.stdout.read() == b"" and "noise" in server.log.read_text()
    assert children and all(map(is_gone, children))


@pytest.mark.parametrize("ending", ["drain over", "second signal", "stdin closed", "killed"])
def test_a_stuck_model_neither_holds_the_exit_nor_outlives_it(repository, ending):
    drain_s = 0 if ending == "drain over" else 600
    flags = "--model-repository", repository, f"--drain-seconds={drain_s}"
    with reference.serve(*flags) as server, Client(server, "grpc") as client:
        children = psutil.Process(server.process.pid).children(recursive=True)
        with held(client, "m") as enqueue:
            queued = enqueue({"x": floats(1, 2)})
            if ending == "stdin closed":
                server.process.stdin.close()
            else:
                server.process.send_signal(signal.SIGKILL if ending == "killed" else signal.SIGTERM)
            if ending == "second signal":
                wait_for(lambda: not client.stock.is_server_ready())
                server.process.terminate()
            assert server.process.wait(30) == (-signal.SIGKILL if ending == "killed" else 0)
            assert refusal(queued.result)[0] == "UNAVAILABLE"
            wait_for(lambda: all(map(is_gone, children)))


def test_losing_the_parent_ends_a_load_that_would_never_finish(tmp_path):
    source = f"open({str(tmp_path / 'loading')!r}, 'w'); import time; time.sleep(600)"
    write_model(tmp_path / "models", "m", probe_config(), source)
    flags = [*reference.ANY_PORTS, "--managed", f"--model-repository={tmp_path / 'models'}"]
    with subprocess.Popen([*reference.COMMAND, *flags], stdin=subprocess.PIPE) as server:
        wait_for((tmp_path / "loading").exists)
        children = psutil.Process(server.pid).children(recursive=True)
    assert server.returncode == 0 and children
    wait_for(lambda: all(map(is_gone, children)))


def test_the_built_in_repository_is_removed(tmp_path):
    with reference.serve("--model=echo", env=os.environ | {"TMPDIR": str(tmp_path)}) as server:
        assert list(tmp_path.glob("perfkit-server-*/echo")) and server.device
        index = json.loads(plain_http(server, "POST", "/v2/repository/index")[2])
        assert [each["name"] for each in index] == ["echo"]
    assert not list(tmp_path.glob("perfkit*"))
