"""Confines the calling process with Landlock, seccomp and resource limits. It needs no privilege and no namespace."""

import ctypes
import errno
import os
import resource
import shutil
import socket
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from py_landlock import AccessFs, Landlock, LandlockError, get_abi_version

MAX_FILE_BYTES = 4 << 30

_SYSTEM = ("/usr", "/lib", "/lib32", "/lib64", "/bin", "/sbin", "/sys", "/nix/store", "/opt/rocm", "/opt/amdgpu")
_ETC = ("alternatives", "group", "ld.so.cache", "ld.so.conf", "ld.so.conf.d", "localtime", "nsswitch.conf",
        "os-release", "passwd")  # fmt: skip
_TOOLS = ("cc", "c++", "gcc", "g++", "clang", "nvcc", "hipcc", "ninja")
_TOOLKITS = ("CUDA_HOME", "CUDA_PATH", "ROCM_HOME", "ROCM_PATH", "LD_LIBRARY_PATH", "LIBRARY_PATH", "CPATH")
_SETTINGS = ("PATH", "PYTHONPATH", "PYTHONHOME", "CC", "CXX", "LANG", "LC_ALL", "OMP_NUM_THREADS", "CUDA_DEVICE_ORDER",
             "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "TRITON_LIBCUDA_PATH",
             "TRITON_PTXAS_PATH")  # fmt: skip

_READ = AccessFs.READ_FILE | AccessFs.EXECUTE
_WRITE = AccessFs.READ_FILE | AccessFs.WRITE_FILE | AccessFs.TRUNCATE | AccessFs.IOCTL_DEV
_OWN = ~(AccessFs.MAKE_CHAR | AccessFs.MAKE_BLOCK)

# Ways to reach other processes, or to leave state behind outside the file system.
_REFUSED = ("ptrace", "process_vm_readv", "process_vm_writev", "pidfd_getfd", "io_uring_setup", "bpf", "userfaultfd",
            "perf_event_open", "shmget", "shmat", "shmctl", "msgget", "msgsnd", "msgrcv", "msgctl", "semget", "semop",
            "semtimedop", "semctl", "mq_open", "mq_unlink", "add_key", "request_key", "keyctl", "unshare", "setns",
            "truncate", "ioprio_set", "syslog")  # fmt: skip
# These succeed and do nothing, because build tools call them. Staying in one process group lets one signal stop or end
# everything a candidate started, and Landlock does not guard a file's metadata.
_IGNORED = ("setsid", "setpgid", "setpriority", "chmod", "fchmod", "fchmodat", "chown", "fchown", "lchown", "fchownat",
            "utime", "utimes", "futimesat", "setxattr", "lsetxattr", "fsetxattr", "removexattr",
            "lremovexattr", "fremovexattr")  # fmt: skip
# fchmodat2, setxattrat, removexattrat and file_setattr: newer than libseccomp's table, and alike on all architectures.
_UNKNOWN = (452, 463, 466, 469)


def unavailable() -> str | None:
    """Why this machine cannot confine a candidate, or None if it can."""
    try:
        import pyseccomp  # noqa: F401

        # The first version forbids all renames between folders, which compilers need.
        return None if get_abi_version() >= 2 else "its kernel's Landlock is older than Linux 5.19's"
    except LandlockError:
        return "its kernel has no Landlock"
    except RuntimeError:
        return "libseccomp is not installed"


def environment() -> dict[str, str]:
    """The variables that a candidate may see: where tools and devices are, and nothing else."""
    kept = {name: os.environ[name] for name in (*_SETTINGS, *_TOOLKITS) if name in os.environ}
    # The ninja that was installed with this package must be found even if its environment is not activated.
    return kept | {"PATH": os.pathsep.join([str(Path(sys.executable).parent), kept.get("PATH", os.defpath)])}


def readable(private: Iterable[Path]) -> list[Path]:
    """The system, Python and the compilers, with each private path cut out of them."""
    tools = [Path(found).resolve() for tool in _TOOLS if (found := shutil.which(tool))]
    # A tool needs the folder it was installed in, unless that is a general one such as ~/.local.
    homes = [tool.parents[1] for tool in tools if len(tool.parents) > 2 and tool.parents[1].name != ".local"]
    toolkits = [folder for name in _TOOLKITS for folder in os.environ.get(name, "").split(os.pathsep)]
    needed = {Path(root).resolve() for root in (*_SYSTEM, sys.prefix, sys.base_prefix, str(Path(__file__).parents[1]))}
    hidden = {path.resolve() for path in private} - needed
    others = {Path(root).resolve() for root in (*sys.path, *toolkits, *map(str, tools + homes)) if root} - hidden
    settings = [Path("/etc", name) for name in _ETC]
    roots = [root for root in (*needed, *others, *settings) if root.exists() and root != Path("/")]
    return sorted({path for root in roots for path in _without(root, hidden)})


def _without(root: Path, hidden: set[Path]) -> Iterator[Path]:
    # Landlock only allows, so a folder that holds something hidden is replaced by its other entries.
    if root in hidden:
        return
    if not any(path.is_relative_to(root) for path in hidden):
        yield root
        return
    for entry in root.iterdir():
        if not entry.is_symlink():
            yield from _without(entry, hidden)


def limit() -> None:
    """What applies even without the sandbox. The fork server watches memory, processes and output."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (MAX_FILE_BYTES, MAX_FILE_BYTES))
    Path("/proc/self/oom_score_adj").write_text("1000")


def confine(scratch: Path, read: Iterable[Path], *, gpu: bool, inspected: bool = False) -> None:
    """Call this before any thread starts: both mechanisms bind only the caller and what it starts later."""
    rules = Landlock(strict=False)
    kernel = [entry for entry in Path("/proc").iterdir() if not entry.name.isdigit() and not entry.is_symlink()]
    for path in (*read, *kernel):
        if path.exists():
            rules.add_path_rule(path, access=_READ | AccessFs.READ_DIR if path.is_dir() else _READ)
    devices = ["null", "zero", "full", "random", "urandom", *(["nvidia*", "kfd", "dri", "dxg"] if gpu else [])]
    # CUDA names its threads through /proc/self, and does not start if it cannot.
    for path in (Path("/proc/self"), *(path for pattern in devices for path in Path("/dev").glob(pattern))):
        rules.add_path_rule(path, access=_WRITE | AccessFs.READ_DIR if path.is_dir() else _WRITE)
    rules.add_path_rule(scratch, access=_OWN)
    rules.apply()
    _drop_capabilities()
    _filter_system_calls(signals_scoped=rules.abi_version >= 6, inspected=inspected)


def _drop_capabilities() -> None:
    # Root in a container could otherwise read other processes' environments.
    header, none = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
    if ctypes.CDLL(None, use_errno=True).capset(header, none):
        raise OSError(ctypes.get_errno(), "capset failed")


def _filter_system_calls(*, signals_scoped: bool, inspected: bool) -> None:
    from pyseccomp import ALLOW, EQ, ERRNO, MASKED_EQ, NE, Arg, SyscallFilter

    rules, refuse = SyscallFilter(ALLOW), ERRNO(errno.EPERM)
    for name in _REFUSED:
        rules.add_rule(refuse, name)
    for name in _IGNORED:
        rules.add_rule(ERRNO(0), name)
    # `Path.touch` takes success in setting a path's time to now as proof that the file exists.
    rules.add_rule(ERRNO(0), "utimensat", Arg(1, EQ, 0))
    rules.add_rule(ERRNO(0), "utimensat", Arg(1, NE, 0), Arg(2, NE, 0))
    rules.add_rule(refuse, "utimensat", Arg(1, NE, 0), Arg(2, EQ, 0))
    for number in _UNKNOWN:
        rules.add_rule(ERRNO(errno.ENOSYS), number)
    # CUDA listens on a local socket of its own. With no datagrams and no connecting, such a socket reaches nothing.
    for name in ("socket", "socketpair"):
        rules.add_rule(refuse, name, Arg(0, NE, socket.AF_UNIX))
        for kind in (socket.SOCK_DGRAM, socket.SOCK_RAW):
            rules.add_rule(refuse, name, Arg(1, MASKED_EQ, 0xF, kind))
    if not inspected:
        rules.add_rule(ERRNO(errno.ENOENT), "connect")
    for name in ("prlimit64", "sched_setscheduler", "sched_setparam", "sched_setattr"):
        rules.add_rule(refuse, name, Arg(0, NE, 0))
    if not signals_scoped:
        for name in ("kill", "tkill", "tgkill", "rt_sigqueueinfo", "rt_tgsigqueueinfo"):
            rules.add_rule(refuse, name, Arg(0, NE, os.getpid()))
        rules.add_rule(refuse, "pidfd_send_signal")
    rules.load()
