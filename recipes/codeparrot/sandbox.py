"""Running a program that nobody has read. docs/codeparrot.md says what it can and cannot do."""

import ctypes
import errno
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from potluck import UsageError

_ALLOW, _FAIL_WITH = 0x7FFF0000, 0x00050000  # libseccomp's actions
# Enough to start Python, read its library and compute. None makes a process, a socket or a place to keep memory.
_SYSTEM_CALLS = """
    access arch_prctl brk clock_getres clock_gettime clock_nanosleep close dup execve exit exit_group faccessat
    faccessat2 fcntl fstat futex getcwd getdents64 getegid geteuid getgid getpid getrandom getrusage gettid gettimeofday
    getuid lseek lstat madvise mmap mprotect mremap munmap nanosleep newfstatat open openat pread64 prlimit64 pselect6
    read readlink readlinkat rseq rt_sigaction rt_sigprocmask rt_sigreturn select set_robust_list set_tid_address
    sigaltstack stat statx sysinfo time uname write writev
"""
_WALL_FACTOR = 10  # for a program that sleeps. A busy machine must not fail one that computes
_PASSED, _FAILED = 86, 87  # statuses that neither a crash nor an early exit gives
_RUNNER = f"""
import os, resource, sys
seconds, memory, end = int(sys.argv[1]), int(sys.argv[2]), os._exit
for name, most in (("CPU", seconds), ("AS", memory), ("CORE", 0), ("NOFILE", 64)):
    resource.setrlimit(getattr(resource, "RLIMIT_" + name), (most, most))
status = {_FAILED}
try:
    exec(compile(sys.stdin.buffer.read(), "program", "exec"), {{}})
    status = {_PASSED}
finally:
    end(status)
"""
_PROBE = """
import hashlib, math, os, random, re, socket, typing
assert set(os.environ) <= {{"PWD", "LC_CTYPE"}} and not os.path.exists({outside!r})
for forbidden in (socket.socket, os.fork, lambda: open("/file", "w"), lambda: bytearray({memory})):
    try:
        forbidden()
    except (OSError, MemoryError):
        continue
    os._exit(1)
"""


def _refusal(cause: str) -> UsageError:
    return UsageError(f"generated code cannot be isolated here, so none is run: {cause}")


def _system_call_filter() -> bytes:
    try:
        library = ctypes.CDLL("libseccomp.so.2")
    except OSError:
        raise _refusal("install libseccomp") from None
    library.seccomp_init.restype = ctypes.c_void_p
    rules = ctypes.c_void_p(library.seccomp_init(_FAIL_WITH | errno.ENOSYS))
    for name in _SYSTEM_CALLS.split():
        if (number := library.seccomp_syscall_resolve_name(name.encode())) >= 0:  # processors differ in their calls
            library.seccomp_rule_add(rules, _ALLOW, number, 0)
    with tempfile.TemporaryFile() as file:
        library.seccomp_export_bpf(rules, file.fileno())
        library.seccomp_release(rules)
        file.seek(0)
        return file.read()


def _python_alone(python: Path) -> list[str]:
    """The mounts for the interpreter and its own libraries. They may lie in the user's home, beside other things."""
    stdlib = Path(sysconfig.get_path("stdlib")).resolve()
    system = [Path(name) for name in ("/usr/lib", "/usr/lib64", "/lib", "/lib64", "/etc/ld.so.cache")]
    own = [python, stdlib, *stdlib.parent.glob("*.so*")]
    shown = [*system, *(path for path in own if not any(path.is_relative_to(folder) for folder in system))]
    words = [word for path in shown for word in ("--ro-bind-try", str(path), str(path))]
    if (packages := stdlib / "site-packages").is_dir():
        words += ["--tmpfs", str(packages), "--remount-ro", str(packages)]
    return [*words, "--remount-ro", "/"]


class Sandbox:
    """Runs a Python program under bubblewrap and seccomp, without the network or the user's files.

    Its time and memory are limited. There is no way to run a program without the isolation.
    """

    def __init__(self, seconds: int, memory_bytes: int) -> None:
        """Refuses unless a trial shows that the isolation holds."""
        if sys.platform != "linux" or not (bwrap := shutil.which("bwrap")):
            raise _refusal("it takes Linux, and bubblewrap's bwrap")
        python, self._filter, self._seconds = Path(sys._base_executable).resolve(), _system_call_filter(), seconds  # type: ignore[attr-defined]
        self._outside = [
            *(bwrap, "--unshare-all", "--unshare-user", "--uid", "65534", "--gid", "65534", "--cap-drop", "ALL"),
            *("--hostname", "sandbox", "--as-pid-1", "--die-with-parent", "--new-session", "--chdir", "/"),
            *_python_alone(python),
        ]
        self._inside = [str(python), "-I", "-S", "-B", "-c", _RUNNER, str(seconds), str(memory_bytes)]
        with tempfile.NamedTemporaryFile() as outside, tempfile.TemporaryFile() as errors:
            if self._status(_PROBE.format(outside=outside.name, memory=memory_bytes), errors.fileno()) != _PASSED:
                errors.seek(0)
                raise _refusal(errors.read(300).decode(errors="replace").strip() or "a trial of the sandbox failed")

    def _status(self, program: str, errors: int = subprocess.DEVNULL) -> int | None:
        with tempfile.TemporaryFile() as rules:
            rules.write(self._filter)
            rules.seek(0)
            try:
                return subprocess.run(
                    [*self._outside, "--seccomp", str(rules.fileno()), *self._inside],
                    input=program.encode(errors="replace"),
                    stdout=subprocess.DEVNULL,
                    stderr=errors,
                    env={},
                    pass_fds=[rules.fileno()],
                    timeout=_WALL_FACTOR * self._seconds,
                ).returncode
            except subprocess.TimeoutExpired:
                return None

    def passes(self, program: str) -> bool:
        """Whether it runs to its end."""
        return self._status(program) == _PASSED
