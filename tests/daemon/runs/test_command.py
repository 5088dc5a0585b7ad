from pinfold import CommandRequest


def test_a_command_gives_its_output_and_status(client):
    run = client.runs.submit(CommandRequest(command=["sh", "-c", "echo out; echo err >&2; exit 3"]), wait=60)
    assert (run.state, run.shape, run.outcome.ending, run.outcome.exit_code) == (
        "finished",
        "basic",
        "exited",
        3,
    )
    assert client.runs.log(run.id) == b"out\nerr\n"
    assert [event.type for event in client.runs.events(run.id)] == ["queued", "started", "output", "finished"]
