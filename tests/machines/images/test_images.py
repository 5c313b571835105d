"""Building, caching and pruning images."""

import contextlib
import hashlib
import os
import shutil
import subprocess
import tarfile

import pytest

import boxwood
from boxwood import Image, Machine, StartFailed
from boxwood.actors.image import steps_of
from boxwood.machines import requirements
from boxwood.machines.cache import folders, home, inventory
from boxwood.machines.cache.workspace import Workspace
from boxwood.machines.images import debian, rootfs, steps

from support import programs
from support.caches import seed_cache
from support.container_images import make_layout, push, serving_registry
from support.programs import BOXWOOD

pytestmark = [pytest.mark.vm, pytest.mark.timeout(400)]


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    seed_cache(tmp_path / "home")
    monkeypatch.setenv("BOXWOOD_HOME", str(tmp_path / "home"))
    yield
    shutil.rmtree(tmp_path / "home")


def build(image):
    with contextlib.closing(Workspace()) as workspace:
        return steps.build_image(workspace, steps_of(image))


def cached():
    return {item.folder: folders.identity(item.folder) for item in inventory.listing()}


def test_steps_add_to_the_image(tmp_path):
    programs.write(tmp_path / "app/data/note", "copied\n")
    image = (
        Image.debian().apt("jq").pip("six==1.16.0").copy(tmp_path / "app", "/opt/").run("cp /opt/app/data/note /ran")
    )
    with boxwood.sandbox(Machine(image=image)) as box:
        result = box.exec("echo [7] | jq .[0]; python -c 'import six; print(six.__version__)'; cat /ran; ls -d /.build")
    assert result.stdout == b"7\n1.16.0\ncopied\n"


def test_only_what_changed_is_built_again(tmp_path):
    note = programs.write(tmp_path / "note", "one")
    start = Image.debian().run("date +%N > /first")
    first = build(start.copy(note, "/note"))
    before = cached()
    os.utime(note, (1, 1))
    assert (
        build(start.copy(shutil.copy(note, tmp_path / "moved"), "/note")) == build(start.copy(note, "/note")) == first
    )
    note.write_text("two")
    second = build(start.copy(note, "/note"))
    assert cached().items() - before.items() == {(second, folders.identity(second))}
    with tarfile.open(second / rootfs.ARCHIVE) as archive:
        assert archive.extractfile("./note").read() == b"two"


@pytest.mark.parametrize(
    ("image", "complaint"),
    [
        (Image.debian().apt("boxwood-no-such-package"), "Unable to locate package boxwood-no-such-package"),
        (Image.debian().pip("six==999"), "No matching distribution found for six==999"),
        (Image.debian().run(r"printf '\033[2Jit %s\n' broke; exit 3"), r"failed:\n.*\\x1b\[2Jit broke"),
        (Image.debian().copy("/no/such/file", "/x"), "cannot read /no/such/file: No such file"),
        (Image.oci("./no-such.tar"), "there is no file or folder .*no-such.tar"),
        (Image.oci(__file__), "is not a whole tar archive"),
    ],
    ids=["apt", "pip", "run", "copy", "missing", "not-an-archive"],
)
def test_a_failing_step_names_its_cause_and_leaves_the_cache_as_it_was(image, complaint):
    before = cached()
    with pytest.raises(StartFailed, match=complaint), boxwood.sandbox(Machine(image=image)):
        pass
    assert (cached(), os.listdir(home.cache_dir() / "v1/run")) == (before, [])


def test_an_image_from_a_registry_runs_as_root_with_its_environment_and_is_fetched_once(tmp_path):
    settings = ["--config.user=nobody", "--config.workingdir=/srv"]
    with contextlib.closing(Workspace()) as workspace:
        layout = make_layout(tmp_path / "layout", debian.base(workspace) / rootfs.ARCHIVE, *settings)
    with serving_registry(tmp_path) as address:
        machine = Machine(image=Image.oci(f"{address}/team/python:v1").run("echo $FROM_IMAGE > /built"))
        push(layout, f"{address}/team/python:v1")
        with pytest.raises(StartFailed, match="manifest unknown"):
            build(Image.oci(f"{address}/team/python:v2"))
        build(machine.image)
    with boxwood.sandbox(machine) as box:
        assert box.exec("cat /built; echo $FROM_IMAGE; whoami; pwd").stdout == b"a=b\na=b\nroot\n/root\n"


def small_layout(tmp_path):
    with tarfile.open(tmp_path / "layer.tar", "w") as layer:
        layer.add(programs.write(tmp_path / "hello", "hello"), "hello")
    return make_layout(tmp_path / "layout", tmp_path / "layer.tar")


def hello_in(image):
    with tarfile.open(build(image) / rootfs.ARCHIVE) as archive:
        return archive.extractfile("./hello").read()


def test_a_name_with_a_tag_and_a_digest_goes_by_the_digest(tmp_path):
    with serving_registry(tmp_path) as address:
        push(small_layout(tmp_path), f"{address}/small:v1", f"--digestfile={tmp_path}/digest")
        for tag in ("", ":no-such-tag"):
            assert hello_in(Image.oci(f"{address}/small{tag}@{(tmp_path / 'digest').read_text()}")) == b"hello"


def test_zstd_layers_are_unpacked(tmp_path):
    source, zstd = f"oci:{small_layout(tmp_path)}:v1", tmp_path / "zstd"
    subprocess.run(["skopeo", "copy", "-q", "--dest-compress-format=zstd", source, f"oci:{zstd}:v1"], check=True)
    assert b"tar+zstd" in subprocess.check_output(["skopeo", "inspect", "--raw", f"oci:{zstd}:v1"])
    assert hello_in(Image.oci(zstd)) == b"hello"


def test_debian_is_verified_on_a_host_that_has_no_gpg_and_does_not_trust_its_keys(tmp_path, monkeypatch):
    """mmdebstrap stops before it fetches anything, and shows the keys that its apt would verify with."""
    show_keys = (
        'eval "$(APT_CONFIG=$MMDEBSTRAP_APT_CONFIG apt-config shell keys Dir::Etc::TrustedParts/d)"; '
        'cat "$keys"/*.gpg | sha256sum >&2; exit 1'
    )
    monkeypatch.setattr(debian, "_OPTIONS", (f"--setup-hook={show_keys}",))
    monkeypatch.setenv(
        "APT_CONFIG", str(programs.write(tmp_path / "apt.conf", f'Dir::Etc::TrustedParts "{tmp_path}";'))
    )
    programs.write(tmp_path / "bin/gpg", "#!/bin/sh\nexit 127").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")
    with pytest.raises(StartFailed, match=hashlib.sha256(requirements.DEBIAN_KEYRING.read_bytes()).hexdigest()):
        build(Image.debian())


@pytest.mark.parametrize("form", ["layout", "tagged layout", "docker save"])
def test_a_local_image_is_unpacked(tmp_path, form):
    layout = small_layout(tmp_path)
    subprocess.run(["skopeo", "copy", "-q", f"oci:{layout}:v1", f"docker-archive:{tmp_path}/saved.tar"], check=True)
    image = Image.oci(
        {"layout": layout, "tagged layout": f"oci:{layout}:v1", "docker save": tmp_path / "saved.tar"}[form]
    )
    assert hello_in(image) == b"hello"


def test_images_lists_the_cache_and_prunes_only_what_is_old_and_unused():
    old, recent, used = (build(Image.debian().run(f"true {name}")) for name in ("old", "recent", "used"))
    with contextlib.closing(Workspace()) as running:
        running.use(used)
        for folder in (old, used):
            os.utime(folder, (0, 0))
        assert "in use         Image.debian().run('true used')" in programs.run(*BOXWOOD, "images").stdout
        assert "removed Image.debian().run('true old')" in programs.run(*BOXWOOD, "images", "prune").stdout
        assert [folder.exists() for folder in (old, recent, used)] == [False, True, True]
        programs.run(*BOXWOOD, "images", "prune", "--all")
        assert list(cached()) == [used]


def test_the_default_image_has_the_hosts_python_or_the_nearest_newer():
    assert [debian.release((3, minor)) for minor in (11, 12, 13, 14)] == ["bookworm", "trixie", "trixie", "trixie"]
