import pytest
from support.recorder import Recorder


@pytest.fixture(scope="session")
def record(tmp_path_factory):
    """record(framework, scenario) has the real framework train, save and train on. It returns the Recording."""
    recorder = Recorder(tmp_path_factory.mktemp("recordings"))
    yield recorder.record
    recorder.close()
