"""`tunefleet drain` and `undrain`."""

import pytest
from support.fleet import RawPeer, in_background, open_session, start_server, start_tracker, status
from support.processes import tunefleet, wait_until

pytestmark = pytest.mark.slow


def command(tracker, *words):
    return tunefleet(*words, "--tracker", f"127.0.0.1:{tracker.port}")


def test_the_holder_finishes_and_the_next_waits_until_it_is_back(processes, tracker, kernels):
    server = start_server(processes, tracker)
    held, name = open_session(tracker, kernels), status(tracker)["devices"][0]["name"]
    assert "is draining: 127.0.0.1 still holds it" in command(tracker, "drain", name).stdout
    waiting = in_background(command, tracker, "drain", name.rpartition(":")[0], "--wait")
    asking = in_background(open_session, tracker, kernels)
    wait_until(lambda: status(tracker)["waits"], "the request")
    assert (held["add"](2), waiting.done()) == (2, False)
    del held
    assert waiting.result(15).stdout.endswith(f"{name} is drained\n")

    processes.kill(server)  # the maintenance
    start_server(processes, tracker, port=server.port)
    assert status(tracker)["waits"][0]["reason"] == "all drained"
    assert command(tracker, "undrain", name).returncode == 0
    second = asking.result(15)
    assert second["add"](3) == 3

    command(tracker, "drain", name, "--now")
    with pytest.raises(Exception, match="is drained"):
        second["add"](1)


def test_refusals(processes, tmp_path):
    tunefleet("token", token := tmp_path / "lab.token")
    tracker = start_tracker(processes, "--token-file", token, "--allow", "127.0.0.1")
    boards = [RawPeer(tracker.port) for _ in range(2)]
    for port, board in enumerate(boards, start=9001):
        board.ask(3, "pi", [port, f"pi:{port}"], None)
    for words, cause in (
        (["127.0.0.1:9001"], "only a holder of the token may drain"),
        (["127.0.0.1", "--token-file", token], "could be 127.0.0.1:9001 or 127.0.0.1:9002"),
        (["127.0.0.1:902", "--token-file", token], "The nearest is 127.0.0.1:9002"),
    ):
        refused = command(tracker, "drain", *words)
        assert (refused.returncode, cause in refused.stderr) == (2, True)
    assert command(tracker, "drain", "127.0.0.1:9001", "--token-file", token).returncode == 0
    assert RawPeer(tracker.port).ask(4, "pi", "", 1)[1][1] == 9002
