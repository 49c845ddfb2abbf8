"""A command that is interrupted and repeated produces the same results as an uninterrupted one."""

import os
import random
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, suppress

import psutil
import pytest

from tests.helpers import PATH_GRU_PLUGIN, REPOSITORY_ROOT, build_command, read_output_files, run_in_process

pytestmark = pytest.mark.slow

POPEN_OPTIONS = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, "cwd": REPOSITORY_ROOT}
SHORT_RUN_OVERRIDES = {"path-gru.patience": 25, "path-gru.max_steps": 400}
SHORT_RUN_OPTIONS = ["--plugin", PATH_GRU_PLUGIN, "--seeds", 2]
SHORT_RUN_OPTIONS += [f"--set={key}={value}" for key, value in SHORT_RUN_OVERRIDES.items()]
LONG_RUN_OPTIONS = ["--plugin", PATH_GRU_PLUGIN, "--models", "sgta,petd", "--tasks", "topic,reply", "--seeds", 1]
LONG_RUN_OPTIONS += ["--set", "*.max_steps=150", "--set", "*.reply_max_steps=150"]
WAIT_TIMEOUT_SECONDS = 240
INTERRUPTION_COUNT = 20


def build_run_command(options, output_directory):
    common_options = ["--datasets", "demo", "--profile", "quick", "--device", "cpu"]
    return build_command("run", *common_options, *options, "--out", output_directory)


def run_to_completion(options, output_directory):
    """Execute `bench run` with `options` without interruption, and return the contents of its output files."""
    subprocess.run(build_run_command(options, output_directory), check=True, **POPEN_OPTIONS)
    return read_output_files(output_directory)


def complete_short_run(output_directory):
    """Equivalent to `run_to_completion` with `SHORT_RUN_OPTIONS`, without starting a CLI process and workers."""
    run_in_process(
        datasets="demo",
        profile="quick",
        plugins=PATH_GRU_PLUGIN,
        seeds=2,
        changes=SHORT_RUN_OVERRIDES,
        out=output_directory,
    )
    return read_output_files(output_directory)


@pytest.fixture(scope="module")
def expected_outputs(tmp_path_factory):
    return complete_short_run(tmp_path_factory.mktemp("expected"))


def wait_until(condition, process):
    """Block until `condition()` is true. Fail if `process` exits first, or after `WAIT_TIMEOUT_SECONDS`."""
    deadline = time.monotonic() + WAIT_TIMEOUT_SECONDS
    while not condition():
        assert process.poll() is None
        assert time.monotonic() < deadline
        time.sleep(0.01)


def interrupt_process(process, signal_number):
    """Send `signal_number`, and assert that all descendants of `process` exit.

    SIGINT is sent to the process group, as by Ctrl-C. SIGKILL is sent only to `process`, as by `kill -9`.
    """
    children = psutil.Process(process.pid).children(recursive=True)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal_number) if signal_number == signal.SIGINT else process.kill()
    process.wait(60)
    _, remaining_children = psutil.wait_procs(children, timeout=20)
    assert not [child for child in remaining_children if child.status() != psutil.STATUS_ZOMBIE]


def restore_sigint_handler():
    """A shell starts background jobs with SIGINT ignored, and their child processes would inherit that."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def start_process(arguments, **options):
    return subprocess.Popen(
        arguments, start_new_session=True, preexec_fn=restore_sigint_handler, **POPEN_OPTIONS | options
    )


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_interrupted_command_resumes(expected_outputs, tmp_path, signal_number):
    process = start_process(build_run_command(SHORT_RUN_OPTIONS, tmp_path), stderr=subprocess.PIPE, text=True)
    wait_until(lambda: any(tmp_path.glob(".work/*/topic.pt")), process)
    interrupt_process(process, signal_number)
    assert process.returncode != 0
    assert "Traceback" not in process.stderr.read()
    assert any(tmp_path.glob(".work/*/topic.pt"))
    assert complete_short_run(tmp_path) == expected_outputs


def test_concurrent_commands_in_one_directory_match_single_command(expected_outputs, tmp_path):
    processes = [start_process(build_run_command(SHORT_RUN_OPTIONS, tmp_path)) for _ in range(2)]
    assert [process.wait() for process in processes] == [0, 0]
    assert read_output_files(tmp_path) == expected_outputs


def test_randomly_timed_interruptions_do_not_change_outputs(tmp_path):
    start_time = time.monotonic()
    expected = run_to_completion(LONG_RUN_OPTIONS, tmp_path / "expected")
    duration = time.monotonic() - start_time
    rng, interruption_count = random.Random(0), 0
    while interruption_count < INTERRUPTION_COUNT:
        output_directory = tmp_path / f"from-{interruption_count}"
        while True:
            process = start_process(build_run_command(LONG_RUN_OPTIONS, output_directory))
            timeout = rng.uniform(0.2, duration / 2) if interruption_count < INTERRUPTION_COUNT else None
            with suppress(subprocess.TimeoutExpired):
                assert process.wait(timeout) == 0
                break
            interrupt_process(process, rng.choice([signal.SIGINT, signal.SIGKILL]))
            interruption_count += 1
        assert read_output_files(output_directory) == expected


def run_on_cluster(options, output_directory, kill_worker):
    """Execute `bench run` on a local Dask cluster of two workers, and return the contents of its output files."""
    pytest.importorskip("distributed")
    with socket.socket() as temporary_socket:
        temporary_socket.bind(("127.0.0.1", 0))
        port = temporary_socket.getsockname()[1]
    address, dask_command = f"tcp://127.0.0.1:{port}", [sys.executable, "-m", "dask"]
    host_options = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    worker_command = [*dask_command, "worker", address, "--nthreads", "1", "--no-nanny", *host_options]
    with ExitStack() as stack:
        stack.callback(start_process([*dask_command, "scheduler", "--port", str(port), *host_options]).kill)
        workers = [start_process(worker_command) for _ in range(2)]
        for worker in workers:
            stack.callback(worker.kill)
        process = start_process(build_run_command([*options, "--scheduler", address], output_directory))
        stack.callback(process.kill)
        if kill_worker:
            # Two training checkpoints indicate that both workers are executing a run.
            wait_until(lambda: len(list(output_directory.glob(".work/*/*.pt"))) > 1, process)
            workers[0].kill()
        assert process.wait(900) == 0
    return read_output_files(output_directory)


def test_cluster_outputs_match_local_outputs(expected_outputs, tmp_path):
    assert run_on_cluster(SHORT_RUN_OPTIONS, tmp_path, kill_worker=False) == expected_outputs


def test_cluster_outputs_match_local_outputs_after_worker_failure(tmp_path):
    actual = run_on_cluster(LONG_RUN_OPTIONS, tmp_path / "cluster", kill_worker=True)
    assert actual == run_to_completion(LONG_RUN_OPTIONS, tmp_path / "local")
