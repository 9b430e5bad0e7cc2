"""Reliable handling of SIGINT and SIGTERM. It imports only the standard library."""

import _thread
import os
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import FrameType
from typing import NoReturn

INTERRUPTED_STATUS = 130
_RETRY_INTERVAL_SECONDS = 0.2
_SHOW_CURSOR = "\x1b[?25h"


def _is_handling_interrupt() -> bool:
    """Return whether the caller is cleanup code that runs because of a `KeyboardInterrupt`."""
    error = sys.exception()
    while error is not None and not isinstance(error, KeyboardInterrupt):
        error = error.__context__
    return error is not None


def _is_loading_extension(frame: FrameType | None) -> bool:
    """Return whether a native module is initializing. An exception there can crash the process."""
    return frame is not None and any(
        caller.f_code.co_qualname.startswith("ExtensionFileLoader.")
        for caller, _ in traceback.walk_stack(frame)
    )


def _exit_process(message: str) -> NoReturn:
    """Skip interpreter finalization, which can crash or block while XLA's threads are running."""
    with suppress(OSError):
        os.write(2, f"{_SHOW_CURSOR if os.isatty(2) else ''}{message}\n".encode())
    os._exit(INTERRUPTED_STATUS)


class _StopHandler:
    """Raises `KeyboardInterrupt` in the main thread until the exception propagates."""

    def __init__(self, exit_message: str | None, timeout_seconds: float) -> None:
        self.exit_message, self.timeout_seconds = exit_message, timeout_seconds
        self.is_requested = self.is_armed = False
        self.block_exited = threading.Event()

    def handle_signal(self, signal_number: int, frame: FrameType | None) -> None:
        self.is_requested = True
        if self.is_armed and not _is_handling_interrupt() and not _is_loading_extension(frame):
            raise KeyboardInterrupt

    def repeat_signal(self, wakeup_socket: socket.socket) -> None:
        """Run in a thread. The socket reports a signal even while native code blocks handlers."""
        for received in iter(lambda: wakeup_socket.recv(1), b""):
            if signal.getsignal(received[0]) == self.handle_signal:
                break
        deadline = time.monotonic() + self.timeout_seconds
        while not self.block_exited.wait(_RETRY_INTERVAL_SECONDS):
            if self.exit_message is not None and time.monotonic() > deadline:
                _exit_process(self.exit_message)
            _thread.interrupt_main(signal.SIGTERM)

    def install(self, cleanup: ExitStack) -> None:
        # The handlers are restored last, when the thread can no longer repeat a signal.
        restoration = cleanup.enter_context(ExitStack())
        previous_hook = sys.unraisablehook
        sys.unraisablehook = lambda details: None if self.is_requested else previous_hook(details)
        cleanup.callback(setattr, sys, "unraisablehook", previous_hook)

        reader, writer = map(cleanup.enter_context, socket.socketpair())
        writer.setblocking(False)
        thread = threading.Thread(target=self.repeat_signal, args=(reader,), daemon=True)
        thread.start()
        cleanup.callback(thread.join)
        cleanup.callback(writer.shutdown, socket.SHUT_WR)
        cleanup.callback(self.block_exited.set)
        previous_descriptor = signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
        cleanup.callback(signal.set_wakeup_fd, previous_descriptor)

        for signal_number in (signal.SIGINT, signal.SIGTERM):
            previous_handler = signal.getsignal(signal_number)
            # A shell's background jobs ignore SIGINT, so that Ctrl-C leaves them running.
            if (signal_number, previous_handler) != (signal.SIGINT, signal.SIG_IGN):
                signal.signal(signal_number, self.handle_signal)
                restoration.callback(
                    signal.signal, signal_number, previous_handler or signal.SIG_DFL
                )


@contextmanager
def handle_stop_signals(
    exit_message: str | None = None, timeout_seconds: float = 10.0
) -> Iterator[None]:
    """Make SIGINT and SIGTERM stop the enclosed block, even where an exception is discarded.

    Python discards a `KeyboardInterrupt` that is raised in a garbage-collector callback or a
    finalizer, and some imports convert it to another exception. Here it is raised again until the
    block exits, but never inside the cleanup code that it triggers. The previous handlers are
    restored on exit. Outside the main thread, this does nothing.

    Args:
        exit_message: If given, a stop ends the process with this message and status 130.
        timeout_seconds: With `exit_message`, the longest wait for native code and for cleanup.

    Raises:
        KeyboardInterrupt: If a signal arrived and `exit_message` is None.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    handler = _StopHandler(exit_message, timeout_seconds)
    with ExitStack() as cleanup:
        handler.install(cleanup)
        try:
            handler.is_armed = True
            yield
        finally:
            handler.is_armed = False
            if handler.is_requested:
                if exit_message is None:
                    raise KeyboardInterrupt from None
                with suppress(OSError, ValueError):
                    sys.stdout.flush()
                _exit_process(exit_message)
