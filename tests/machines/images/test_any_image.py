"""Images with no Python, an old one, musl, or no shell."""

import shutil
import ssl
import subprocess
import sys
from contextlib import closing
from http.client import HTTPConnection
from types import SimpleNamespace
from unittest import mock

import pytest
import trustme

import boxwood
from boxwood import Child, Image, Machine, Mount, Network, Secret, StartFailed, Supervisor
from boxwood.actors.image import steps_of
from boxwood.agents.history import History
from boxwood.machines.cache.workspace import Workspace
from boxwood.machines.images import disks, oci, steps

from support import programs, servers
from support.caches import seed_cache
from support.container_images import add_busybox, bare_layout, make_layout
from support.loopback_names import PRIVATE, resolving
from support.puppets import BoxPuppet

pytestmark = [pytest.mark.vm, pytest.mark.timeout(400), pytest.mark.usefixtures("home_for_the_file")]

OWN_PYTHON = "/run/boxwood-python/bin/python3"
HELLO = '#include <stdio.h>\nint main(void) { puts("hello from C"); }'


def build(image):
    with closing(Workspace()) as workspace:
        return steps.build_image(workspace, steps_of(image))


def python_of(image, disk_mib=512):
    with closing(Workspace()) as workspace:
        return disks.disk(workspace, steps_of(image), disk_mib).python


def out(box, command, **options):
    result = box.exec(command, **options)
    assert result.exit_code == 0, result
    return result.stdout.decode()


def add_hosts_files(root, *paths):
    for path in paths:
        (target := root / path.lstrip("/")).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, target)


@pytest.fixture(scope="module")
def bare(tmp_path_factory, home_for_the_file):
    return Image.oci(bare_layout(tmp_path_factory.mktemp("bare")))


@pytest.fixture(scope="module")
def musl(tmp_path_factory, home_for_the_file):
    """Much like Alpine."""
    folder = tmp_path_factory.mktemp("musl")
    root = add_busybox(folder / "files", "bin/sh", "bin/wget")
    add_hosts_files(root, "/lib/ld-musl-x86_64.so.1")
    subprocess.run(["musl-gcc", "-o", root / "bin/hello", programs.write(folder / "hello.c", HELLO)], check=True)
    programs.write(root / "etc/passwd", "root:x:0:0::/root:/bin/sh\napp:x:1234:1234::/home/app:/bin/sh\n")
    trustme.CA().cert_pem.write_to_path(programs.write(root / "etc/ssl/certs/ca-certificates.crt", ""))
    programs.write(root / "etc/group", "root:x:0:\napp:x:1234:\n")
    layout = make_layout(folder / "layout", root, "--config.user=app", "--config.workingdir=/srv/app")
    return Image.oci(layout).run("mkdir -p /srv/app; chown app /srv/app")


@pytest.fixture(scope="module")
def old(tmp_path_factory, home_for_the_file):
    """conda-forge's Python 3.9, on just enough of Debian's C library."""
    folder = tmp_path_factory.mktemp("old")
    root = add_busybox(folder / "files", "bin/sh", "bin/wget")
    installer = programs.REPOSITORY / "tests/support/old_python.py"
    subprocess.run([sys.executable, installer, root / "opt/conda", folder / "cache"], check=True)
    libraries = ("c.so.6", "m.so.6", "dl.so.2", "pthread.so.0", "rt.so.1", "util.so.1")
    add_hosts_files(root, "/lib64/ld-linux-x86-64.so.2", *(f"/lib/x86_64-linux-gnu/lib{name}" for name in libraries))
    settings = ["--config.env=PATH=/opt/conda/bin:/bin", "--config.env=PYTHONHOME=/opt/conda"]
    return Image.oci(make_layout(folder / "layout", root, *settings))


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    """Two servers, of which `api` has TLS and gets a secret, and a folder that they serve."""
    folder, authority, tls = tmp_path_factory.mktemp("served"), trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    programs.write(folder / "files/page", "served\n")
    authority.issue_cert("api.test").configure_cert(tls)
    authority.cert_pem.write_to_path(folder / "ca.pem")
    with (
        resolving(dict.fromkeys(["site.test", "api.test"], PRIVATE)),
        mock.patch.dict("os.environ", SSL_CERT_FILE=str(folder / "ca.pem")),
        servers.serving(folder) as site,
        servers.serving(folder, tls) as api,
    ):
        yield SimpleNamespace(folder=folder, site=site, api=api)


@pytest.fixture(scope="module")
def boxes(start_shared_tree, bare, musl, old, world):
    """A box on each image, by its name."""
    shared = {"disk_mib": 512, "network": Network(allow=["site.test"])}
    machines = {
        "bare": Machine(image=bare, secrets=[Secret("KEY", "the real value", ["api.test"])], **shared),
        "musl": Machine(image=musl, mounts=[Mount(world.folder / "files", "/mounted")], **shared),
        "old": Machine(image=old, **shared),
    }
    children = [Child(name, BoxPuppet, machine=machine) for name, machine in machines.items()]
    return start_shared_tree(Supervisor("images", children), "vm").ref


on_each = pytest.mark.parametrize("name", ["bare", "musl", "old"])


@on_each
def test_commands_and_files_work(boxes, name, tmp_path):
    box = boxes(name)
    box.write("note", "one\n")
    assert out(box, "cat note - | tr a-z A-Z >loud; echo $FROM_IMAGE", stdin="two\n") == "a=b\n"
    assert box.read("loud") == b"ONE\nTWO\n"
    box.upload(programs.write(tmp_path / "up/deep/file", "there and back").parents[1], "tree")
    box.download("tree", tmp_path / "down")
    assert (tmp_path / "down/deep/file").read_text() == "there and back"


@pytest.mark.parametrize(("name", "owner"), [("bare", "0"), ("musl", "app"), ("old", "0")])
def test_file_calls_work_and_name_the_owner_if_the_image_does(boxes, name, owner):
    box = boxes(name)
    box.mkdir("calls/deep")
    with box.watch("calls") as watch:
        box.write("calls/a", "12345")
        box.rename("calls/a", "calls/b")
        assert ("renamed", "b") in [(change.kind, change.name) for change in watch.drain()]
    assert [(each.name, each.kind) for each in box.listdir("calls")] == [("b", "file"), ("deep", "folder")]
    info = box.stat("calls/b")
    assert (info.path, info.size, info.owner) == (out(box, "pwd").strip() + "/calls/b", 5, owner)
    box.remove("calls", recursive=True)
    with pytest.raises(FileNotFoundError):
        box.stat("calls")


@on_each
def test_a_command_on_a_terminal_is_detached_and_attached_again(boxes, name):
    box = boxes(name)
    process = box.spawn('read line; echo "<$line>"; stty size', terminal=(80, 24))
    process.resize(100, 30)
    process.detach()
    with box.attach(process.pid) as again:
        again.stdin.write(b"typed\n")
        assert again.wait(60, close_stdin=False).stdout.split() == [b"typed", b"<typed>", b"30", b"100"]


@on_each
def test_the_network_works_through_the_proxy_and_as_plain_tcp(boxes, name, world):
    box, page = boxes(name), f".test:{world.site.server_port}/files/page"
    for proxy in ("on", "off"):
        assert out(box, ["wget", "-qO-", "-Y", proxy, f"http://site{page}"]) == "served\n"
    assert b"bad address" in box.exec(["wget", "-Y", "off", f"http://other{page}"]).stderr


def test_a_secret_works_on_an_image_that_has_no_certificates(boxes, world):
    request = f"Request('https://api.test:{world.api.server_port}/', headers={{'Authorization': os.environ['KEY']}})"
    assert boxes("bare").ask(f"from urllib.request import *; urlopen({request}).status", timeout=120) == 200
    assert [headers["Authorization"] for _, headers, _ in world.api.requests] == ["the real value"]


def test_a_port_is_exposed_and_a_folder_mounted(boxes):
    box = boxes("musl")
    out(box, "httpd -p 8000 -h /mounted >/dev/null 2>&1")
    with closing(HTTPConnection(PRIVATE, box.expose(8000), timeout=60)) as connection:
        connection.request("GET", "/page")
        assert connection.getresponse().read() == b"served\n"


def test_the_smallest_machine_runs_an_image_with_no_accounts_and_makes_its_user(bare):
    with boxwood.sandbox(Machine(image=bare, memory_mib=128, disk_mib=512, user="dev")) as box:
        box.write("/tmp/mine", "")
        assert (out(box, "id -un; echo $HOME"), box.stat("/tmp/mine").owner) == ("dev\n/home/dev\n", "dev")


@on_each
def test_a_class_falls_back_on_a_whole_python_that_is_not_among_the_images_files(boxes, name):
    box = boxes(name)
    modules = "bz2, ctypes, curses, decimal, hashlib, lzma, readline, sqlite3, ssl, uuid, zlib"
    code = f"import sys, {modules}; print(sys.executable, ssl.create_default_context().cert_store_stats()['x509'] > 0)"
    run = f"__import__('subprocess').check_output([__import__('sys').executable, '-c', {code!r}], text=True)"
    assert box.ask(run, timeout=120) == f"{OWN_PYTHON} True\n"
    assert out(box, "find / -xdev -name 'python3.1[0-9]'", user=0) == ""


def test_a_class_trusts_the_images_own_certificates_if_it_has_any(boxes):
    assert boxes("musl").ask("__import__('ssl').create_default_context().cert_store_stats()['x509']") == 1


def test_an_image_with_no_shell_gets_only_a_link_to_one(boxes):
    box = boxes("bare")
    assert out(box, "pwd; echo $PATH; ls /bin; readlink /bin/sh") == "/made/at/boot\n/app\nsh\n/run/boxwood/sh\n"
    assert (out(box, ["echo", "its own"]), box.exec(["ls"]).exit_code) == ("its own\n", 127)


def test_programs_on_musl_run_as_the_images_user_in_its_workdir(boxes):
    box = boxes("musl")
    assert out(box, ["hello"]) == "hello from C\n"
    assert out(box, "echo $HOME") == "/home/app\n"
    box.write("mine", "")
    assert out(box, "id -un; pwd; stat -c %U /srv/app/mine; ls /run/boxwood/sh 2>&1 | grep -c 'No such'") == (
        "app\n/srv/app\napp\n1\n"
    )
    assert out(box, "id -un; pwd", user="root", cwd="/etc") == "root\n/etc\n"
    assert box.ask("[os.getuid(), os.getcwd()]") == [0, "/srv/app"]


def test_commands_get_the_images_old_python(boxes):
    assert out(boxes("old"), ["python3", "-c", "import sys; print(sys.version_info[:2])"]) == "(3, 9)\n"


def test_a_class_that_lacks_a_package_is_told_which_python_it_is_on(boxes, bare):
    class Needy(boxwood.Box):
        machine = Machine(image=bare, memory_mib=128, disk_mib=512)

        def on_start(self):
            return programs.psutil

    with pytest.raises(StartFailed, match="runs on Boxwood's own, which has only the standard library"):
        boxwood.start(Supervisor("app", [Child("needy", Needy)]))


def test_the_agent_outlives_all_of_the_images_files(boxes):
    fork = boxes("old").fork()[0]
    fork.exec("rm -rf /opt /lib /lib64 /etc /run/boxwood-python /bin")
    fork.write("/after", "still here")
    assert (fork.read("/after"), fork.ask("__import__('fractions').Fraction(2, 4).denominator")) == (b"still here", 2)
    fork.stop()


def test_a_box_with_no_shell_is_restored_and_rebooted(boxes):
    box = boxes("bare")
    box.exec("echo first >state")
    snapshot = box.snapshot()
    box.exec("echo second >state")
    box.restore(snapshot)
    box.reboot(timeout=120)
    assert out(box, "pwd; cat state") == "/made/at/boot\nfirst\n"


def test_a_history_keeps_the_python_and_the_workdir_where_the_image_is_not_cached(bare, tmp_path, monkeypatch):
    with History(tmp_path / "h", Machine(image=bare, memory_mib=128, disk_mib=512)) as history:
        base = history.head
        history.exec("echo kept >file")
        assert [change.path for change in history.diff(base, "HEAD")] == ["made/at/boot/file"]
    seed_cache(tmp_path / "home")
    monkeypatch.setenv("BOXWOOD_HOME", str(tmp_path / "home"))
    with History(tmp_path / "h") as history:
        assert history.exec("cat file").stdout == b"kept\n"
    shutil.rmtree(tmp_path / "home")


def test_an_image_with_a_fit_python_and_no_shell_gets_a_shell_too():
    with boxwood.sandbox(Machine(image=Image.debian().run("rm /bin/sh"))) as box:
        assert out(box, "readlink /bin/sh; ls -d /run/boxwood*") == "/run/boxwood/sh\n/run/boxwood\n"


def with_python(tmp_path, *files):
    """An image whose files only look like a Python's."""
    for name in ("usr/bin/python3", "usr/lib/python3.12/os.py", *files):
        programs.write(tmp_path / "files" / name, "")
    settings = ["--config.user=7:8", "--config.workingdir=app/"]
    return Image.oci(make_layout(tmp_path / "layout", tmp_path / "files", *settings))


def test_an_image_with_a_fit_python_uses_it_and_its_config_only_if_asked(tmp_path):
    image = with_python(tmp_path, "usr/lib/python3.12/ctypes/__init__.py")
    assert (python_of(image).path, python_of(image).defaults) == ("/usr/bin/python3", {})
    assert python_of(image.use_config()).defaults == {"user": "7:8", "folder": "/app"}
    assert build(image.use_config()) == build(image)
    (build(image) / oci.DEFAULTS).unlink()  # As an earlier release left it.
    assert python_of(image.use_config().run("true")).defaults == {"user": "7:8", "folder": "/app"}


def test_part_of_a_python_is_not_fit_and_the_config_can_be_declined(tmp_path):
    python = python_of(with_python(tmp_path).use_config(False))
    assert (python.path, python.defaults) == (OWN_PYTHON, {})


def test_an_image_whose_python_fails_at_length_is_reported_with_what_it_said(tmp_path):
    root = add_busybox(tmp_path / "files", "bin/sh", "bin/seq", "bin/stty", "bin/reboot")
    script = "#!/bin/sh\n/bin/seq 5000; /bin/stty sane; /bin/reboot -f"  # stty waits until the output has left.
    programs.write(root / "usr/bin/python3.11", script).chmod(0o755)
    (root / "usr/bin/python3").symlink_to("python3.11")
    machine = Machine(image=Image.oci(make_layout(tmp_path / "layout", root)), disk_mib=512)
    with pytest.raises(StartFailed, match=r"(?s)failed to boot.*4999\s+5000"), boxwood.sandbox(machine):
        pass


def test_what_an_image_lacks_for_a_step_is_named(bare):
    for image, lacking in [(bare.apt("git"), "apt-get"), (bare.pip("six"), "python3")]:
        with pytest.raises(StartFailed, match=f"the image has no {lacking}"):
            build(image)
    with pytest.raises(StartFailed, match="disk_mib may be at most 2000000"):
        python_of(bare, 2_000_001)
