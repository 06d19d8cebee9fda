import subprocess
import sys

from warpwright.evaluator import watchdog

HOG = "held = bytearray(300 << 20); print(flush=True); input()"


def test_a_group_is_marked_once_it_holds_more_than_its_memory(tmp_path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOG], start_new_session=True, **pipes) as hog:
        hog.stdout.readline()
        roomy, tight = (watchdog.Watched(hog.stdout.fileno(), -1, tmp_path, mib << 20) for mib in (1024, 205))
        for group in (roomy, tight):
            watchdog.inspect({hog.pid: group})
        hog.communicate(b"\n")
    assert (roomy.reason, tight.reason) == ("", "used more than 0.2 GiB of host memory")
