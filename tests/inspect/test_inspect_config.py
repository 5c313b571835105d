"""What a task may give as its sandbox's configuration, and what loading the provider costs."""

import sys
import tarfile

import pytest
from inspect_ai.util import ComposeConfig, SandboxEnvironmentSpec

from boxwood import Image, Machine, Mount, Network, Secret
from boxwood.inspect import MachineConfig
from boxwood.inspect.config import machine_for

from support import programs

SECRET = Secret("INSPECT_TEST_KEY", "31415926535", ["example.com"])
in_both_forms = pytest.mark.parametrize("given", [lambda machine: machine, MachineConfig], ids=["bare", "wrapped"])


def through_a_log(config):
    text = SandboxEnvironmentSpec("boxwood", config).model_dump_json()
    assert SECRET.value not in text
    return SandboxEnvironmentSpec.model_validate_json(text).config


def test_inspect_finds_the_provider_and_loads_no_more_of_boxwood():
    program = (
        "import sys\n"
        "from inspect_ai.util._sandbox.registry import registry_find_sandboxenv\n"
        "print(registry_find_sandboxenv('boxwood').__name__, *sorted(m for m in sys.modules if 'boxwood.' in m))"
    )
    result = programs.run(sys.executable, "-c", program)
    loaded = "boxwood.inspect boxwood.inspect.config boxwood.inspect.provider"
    assert result.stdout == f"BoxwoodSandbox {loaded}\n", result.stderr


def test_text_names_a_dockerfile_its_folder_or_an_image(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("env/Dockerfile", "Containerfile"):
        programs.write(tmp_path / name, "FROM scratch")
    with tarfile.open("saved.tar", "w") as archive:
        archive.add("env")
    for text in ("env/Dockerfile", "env", "Containerfile", "absent.Dockerfile"):
        assert machine_for(text) == Machine(image=Image.dockerfile(text), memory_mib=1024)
    for text in ("python:3.13-slim", "localhost:5000/team/app", "saved.tar"):
        assert machine_for(text) == Machine(image=Image.oci(text).use_config(), memory_mib=1024)


@pytest.mark.parametrize(
    ("config", "error", "complaint"),
    [
        ("/task/compose.yaml", ValueError, "does not run Compose files, such as /task/compose.yaml"),
        (ComposeConfig(services={}), ValueError, "does not run Compose files"),
        (Image.debian(), TypeError, "or a Machine, not of the type Image"),
    ],
    ids=["compose-file", "compose", "image"],
)
def test_a_bad_configuration_is_refused(config, error, complaint):
    with pytest.raises(error, match=complaint):
        machine_for(config)


@in_both_forms
def test_a_machine_comes_back_from_a_log_as_it_was(given):
    machine = Machine(
        image=Image.oci("node:22").run("true").use_config(),
        memory_mib=512,
        env={"A": "b"},
        network=Network(["example.com"], {80: 8080}),
        mounts=[Mount("data", "/data", read_only=False)],
        user=1000,
    )
    assert machine_for(given(machine)) == machine_for(through_a_log(given(machine))) == machine


@in_both_forms
def test_a_secret_stays_out_of_the_log_and_comes_from_the_environment_on_a_retry(given, monkeypatch):
    machine = Machine(secrets=[SECRET])
    assert machine_for(given(machine)) == machine
    assert SECRET.value not in repr(given(machine))
    logged = through_a_log(given(machine))
    with pytest.raises(ValueError, match="set the variable INSPECT_TEST_KEY"):
        machine_for(logged)
    monkeypatch.setenv(SECRET.name, SECRET.value)
    assert machine_for(logged) == machine
