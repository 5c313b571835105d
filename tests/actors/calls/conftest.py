import pytest

from boxwood import Child

from support.services import BoxService, HostService


class Services:
    """Declares and starts services on a stage."""

    def __init__(self, stage):
        self.stage = stage
        self.cls = HostService if stage.runtime == "host" else BoxService

    def start(self, *names, **options):
        """Gives a proxy of each."""
        self.system = self.stage.start(*(Child(name, self.cls, **options) for name in names or "a"))
        proxies = [self.proxy(name) for name in names or "a"]
        return proxies if len(proxies) > 1 else proxies[0]

    def proxy(self, name="a", **options):
        return self.system.ref(name).proxy(self.cls, **options)

    def restarts(self, name="a"):
        return self.system.status()[name].restarts


@pytest.fixture
def services(stage):
    return Services(stage)


@pytest.fixture
def boxes(box_stage):
    return Services(box_stage)
