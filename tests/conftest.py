import pytest
from support.recorder import Recorder


@pytest.fixture(scope="session")
def recorder(tmp_path_factory):
    frameworks = Recorder(tmp_path_factory.mktemp("recordings"))
    yield frameworks
    frameworks.close()


@pytest.fixture
def record(recorder):
    """record(framework, scenario) has the real framework train, save and train on. It returns the Recording."""
    return recorder.record
