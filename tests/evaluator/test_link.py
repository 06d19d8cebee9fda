import pytest

from warpwright.evaluator.link import LostError, Pipe


def test_a_request_after_the_command_has_ended_still_learns_why():
    pipe = Pipe(["/bin/sh", "-c", "echo no luck >&2; exit 7"], {})
    for _ in range(2):
        with pytest.raises(LostError, match=r"exit code 7\): no luck"):
            pipe.exchange("hello", {})
    pipe.close()
