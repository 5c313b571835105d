import shutil

import pytest

from support.caches import seed_cache


@pytest.fixture(scope="module")
def home_for_the_file(tmp_path_factory):
    folder = tmp_path_factory.mktemp("home")
    seed_cache(folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BOXWOOD_HOME", str(folder))
        yield
    shutil.rmtree(folder)
