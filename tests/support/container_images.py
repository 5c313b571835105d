"""Small container images, made here as OCI layouts, and a registry to serve them."""

import contextlib
import shutil
import subprocess

from boxwood.machines.cache.workspace import Workspace
from boxwood.machines.images import initramfs

from support import programs, servers


def make_layout(layout, layer, *settings):
    """`layer` is a tar archive or a folder. `settings` are options of `umoci config`."""
    image = ["--image", f"{layout}:v1"]
    for words in (
        ["init", "--layout", layout],
        ["new", *image],
        ["insert", *image, layer, "/"] if layer.is_dir() else ["raw", "add-layer", *image, layer],
        ["config", *image, "--config.env", "FROM_IMAGE=a=b", *settings],
    ):
        subprocess.run(["umoci", *words], check=True)
    return layout


def add_busybox(root, *paths):
    """Debian's static busybox, which is the program that its name says."""
    with contextlib.closing(Workspace()) as workspace:
        busybox = initramfs.kernel(workspace) / "busybox"
    for path in paths:
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(busybox, root / path).chmod(0o755)
    return root


def bare_layout(folder):
    """Two static programs and nothing else: no shell, no C library, no /etc."""
    root = add_busybox(folder / "bare-files", "app/echo", "app/wget")
    return make_layout(folder / "bare", root, "--config.env=PATH=/app", "--config.workingdir=/made/at/boot")


@contextlib.contextmanager
def serving_registry(tmp_path):
    address = f"127.0.0.1:{servers.free_port()}"
    settings = (
        f"version: 0.1\nstorage: {{filesystem: {{rootdirectory: {tmp_path}/store}}}}\nhttp: {{addr: '{address}'}}"
    )
    with programs.running("docker-registry", "serve", programs.write(tmp_path / "registry.yml", settings)) as registry:
        programs.read_until(registry, "listening on")
        yield address


def push(layout, name, *options):
    command = ["skopeo", "copy", "-q", "--dest-tls-verify=false", *options, f"oci:{layout}:v1", f"docker://{name}"]
    subprocess.run(command, check=True)
