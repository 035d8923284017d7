"""`moebox down`."""

from appliance.home import Home


def down() -> None:
    """Stop the workers that a stopped daemon left running in Docker. The next daemon starts the same models."""
    from appliance.workers.docker.runtime import DockerRuntime
    from appliance.workers.stopping import stop_survivors
    from appliance.workers.timeouts import Timeouts

    home = Home.from_environment()
    with home.claim():
        count = stop_survivors(DockerRuntime(home), Timeouts().stop) if any(home.containers.iterdir()) else 0
    print(f"Stopped {count} worker{'' if count == 1 else 's'}.")
