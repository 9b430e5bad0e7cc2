import gc
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from brainpace.runtime.signals import handle_stop_signals


def get_handlers():
    return signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM), sys.unraisablehook


def sleep_in_steps(seconds):
    for _ in range(int(100 * seconds)):
        time.sleep(0.01)


def raise_signal_in_gc_callback():
    gc.callbacks.append(lambda phase, _: phase == "stop" and signal.raise_signal(signal.SIGTERM))
    try:
        gc.collect(0)
    finally:
        gc.callbacks.pop()


def raise_and_suppress_signal():
    with suppress(BaseException):
        signal.raise_signal(signal.SIGTERM)


def raise_signal_as_import_error():
    try:
        signal.raise_signal(signal.SIGTERM)
    except KeyboardInterrupt as error:
        raise ImportError from error


@pytest.mark.parametrize(
    "raise_signal",
    [raise_signal_in_gc_callback, raise_and_suppress_signal, raise_signal_as_import_error],
)
def test_handle_stop_signals_interrupts_after_discarded_exception(raise_signal):
    expected_handlers, events = get_handlers(), []
    with pytest.raises(KeyboardInterrupt), handle_stop_signals():
        raise_signal()
        sleep_in_steps(30)
        events.append("completed")
    assert not events
    assert get_handlers() == expected_handlers


def test_handle_stop_signals_does_not_interrupt_cleanup():
    events = []
    with pytest.raises(KeyboardInterrupt), handle_stop_signals():
        try:
            signal.raise_signal(signal.SIGTERM)
        finally:
            signal.raise_signal(signal.SIGTERM)
            sleep_in_steps(0.5)
            events.append("cleaned up")
    assert events == ["cleaned up"]


def test_handle_stop_signals_does_nothing_outside_main_thread():
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(handle_stop_signals()(get_handlers)).result() == get_handlers()


def test_handle_stop_signals_exits_while_native_code_blocks():
    script = """
import hashlib, sys
from brainpace.runtime.signals import handle_stop_signals
with handle_stop_signals("stopped", timeout_seconds=0.1):
    print("numpy" in sys.modules, flush=True)
    hashlib.pbkdf2_hmac("sha512", b"", b"", 2**31 - 1)
"""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    process = subprocess.Popen([sys.executable, "-c", script], **pipes)
    try:
        assert process.stdout.readline() == "False\n"
        time.sleep(0.2)
        process.terminate()
        assert process.communicate(timeout=60) == ("", "stopped\n")
    finally:
        process.kill()
    assert process.returncode == 130
