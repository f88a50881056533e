import gc

import pytest
from support.recorder import Recorder


def pytest_collection_finish():
    gc.freeze()  # The frameworks' modules never become garbage, and are slow to search.


@pytest.fixture(scope="session")
def recorder(tmp_path_factory, worker_id):
    own = tmp_path_factory.getbasetemp()
    folder = (own if worker_id == "master" else own.parent) / "recordings"
    folder.mkdir(exist_ok=True)
    frameworks = Recorder(folder)
    yield frameworks
    frameworks.close()


@pytest.fixture
def record(recorder):
    """record(framework, scenario) has the real framework train, save and train on. It returns the Recording."""
    return recorder.record
