"""Starts Python processes that already have the slow libraries imported, which saves seconds each time.

A server imports those, but not netcarve, and forks for each request. A test of imports or of peak memory needs
`support.fresh_python` instead.
"""

import atexit
import contextlib
import functools
import gc
import importlib
import json
import os
import runpy
import signal
import socket
import subprocess
import sys
import types
from concurrent.futures import ThreadPoolExecutor

LIBRARIES = ["torch", "torch._dynamo", "torch.distributed.run", "jinja2", "onnx", "PIL.Image", "rich.progress", "typer"]


def start_python(*arguments, cwd=None, env=None):
    """Start `python *arguments`, with `env` added to the environment and with pipes of text for its output."""
    arguments = [str(argument) for argument in arguments]
    environment = os.environ | (env or {})
    if sys.platform == "linux":
        return ForkedPython(arguments, os.path.abspath(cwd or "."), environment)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([sys.executable, *arguments], cwd=cwd, env=environment, text=True, **pipes)


class ForkedPython:
    """The part of `subprocess.Popen` that the tests use."""

    def __init__(self, arguments, cwd, environment):
        self.args = arguments
        self.returncode = None
        self._replies, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        (stdout, their_stdout), (stderr, their_stderr) = os.pipe(), os.pipe()
        request = json.dumps([arguments, cwd, environment]).encode()
        socket.send_fds(_server(), [request], [theirs.fileno(), their_stdout, their_stderr])
        theirs.close()
        os.close(their_stdout)
        os.close(their_stderr)
        self.stdout = os.fdopen(stdout)
        self.stderr = os.fdopen(stderr)
        self.pid = int(self._replies.recv(32))

    def wait(self, timeout=None):
        if self.returncode is None:
            self._replies.settimeout(timeout)
            try:
                self.returncode = int(self._replies.recv(32))
            except (TimeoutError, BlockingIOError):
                raise subprocess.TimeoutExpired(self.args, timeout) from None
            self._replies.close()
        return self.returncode

    def poll(self):
        with contextlib.suppress(subprocess.TimeoutExpired):
            return self.wait(0)

    def send_signal(self, number):
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def communicate(self, timeout=None):
        pool = ThreadPoolExecutor(2)
        output = tuple(pool.map(_read_to_end, [self.stdout, self.stderr], timeout=timeout))
        pool.shutdown()
        self.wait(timeout)
        return output


def _read_to_end(pipe):
    with pipe:
        return pipe.read()


@functools.cache
def _server():
    """Return the socket of this process's server, which ends when that is closed."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        subprocess.run([sys.executable, __file__], stdin=theirs, stdout=subprocess.DEVNULL, check=True)
    atexit.register(ours.close)
    return ours


def _serve():
    """Fork for each request. Only the new processes return, each with its request."""
    requests = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        request, descriptors, _, _ = socket.recv_fds(requests, 2**20, 3)
        if not request:
            os._exit(0)
        if os.fork() == 0:
            requests.close()
            _fork_and_report(*descriptors)
            return json.loads(request)
        for descriptor in descriptors:
            os.close(descriptor)


def _fork_and_report(replies, stdout, stderr):
    """Return in a new process, whose id and exit code this one sends to the client."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    pid = os.fork()
    if pid == 0:
        os.dup2(stdout, 1)
        os.dup2(stderr, 2)
        os.close(replies)
    os.close(stdout)
    os.close(stderr)
    if pid:
        with contextlib.suppress(BrokenPipeError):
            os.write(replies, b"%d" % pid)
            os.write(replies, b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        os._exit(0)


def _run(arguments, cwd, environment):
    """Do as the interpreter does with `-c CODE`, `-m MODULE` or a script."""
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    sys.stdout = os.fdopen(1, "w", closefd=False)  # the server's own streams do not know that they are pipes
    sys.stderr = os.fdopen(2, "w", buffering=1, errors="backslashreplace", closefd=False)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.modules["torch"].seed()  # or all the processes would draw the same numbers
    sys.modules["numpy"].random.seed()
    folders = [os.path.abspath(folder) for folder in environment.get("PYTHONPATH", "").split(os.pathsep) if folder]
    sys.path[:1] = [cwd, *folders]
    if arguments[0] == "-c":
        sys.argv = ["-c", *arguments[2:]]
        sys.modules["__main__"] = main = types.ModuleType("__main__")
        exec(arguments[1], vars(main))
    elif arguments[0] == "-m":
        sys.argv = arguments[1:]
        sys.modules.pop(arguments[1], None)
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = arguments
        sys.path[0] = os.path.dirname(os.path.abspath(arguments[0]))
        runpy.run_path(arguments[0], run_name="__main__")


if __name__ == "__main__":
    if os.fork():  # the server is no child of the tests, some of which look for processes left behind
        os._exit(0)
    gc.disable()
    for library in LIBRARIES:
        importlib.import_module(library)
    gc.freeze()
    gc.enable()
    _run(*_serve())
