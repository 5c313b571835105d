"""Image.dockerfile."""

import os
import signal
import tarfile
import tomllib
from contextlib import closing, suppress
from pathlib import Path

import psutil
import pytest

import boxwood
from boxwood import Image, Machine, StartFailed
from boxwood.actors.image import steps_of
from boxwood.machines.cache import inventory
from boxwood.machines.cache.workspace import Workspace
from boxwood.machines.images import build_context, debian, dockerfile, rootfs, steps
from boxwood.supervisors.declaring import container_images

from support import programs
from support.container_images import add_busybox, bare_layout, make_layout, push, serving_registry
from support.programs import BOXWOOD
from support.ray_cluster import until

pytestmark = pytest.mark.timeout(400)


def builds(test):
    return pytest.mark.vm(pytest.mark.usefixtures("home_for_the_file")(test))


TWO_STAGES = """\
FROM scratch AS builder
COPY sh /bin/sh
COPY src \\
     /src/
RUN cat /src/* | tr a-z A-Z >/product

FROM scratch
COPY --from=builder /product /opt/app/product
ENV GREETING="héllo there" HOME=/opt
WORKDIR /opt/app
USER 1234
"""


def build(image):
    with closing(Workspace()) as workspace:
        return steps.build_image(workspace, steps_of(image))


def files_of(image):
    with tarfile.open(build(image) / rootfs.ARCHIVE) as archive:
        return {each.name[2:]: archive.extractfile(each).read() for each in archive if each.isfile()}


def command_of(process):
    with suppress(psutil.Error):
        return process.cmdline()
    return []


@pytest.fixture
def project(tmp_path):
    folder = add_busybox(tmp_path / "my project", "sh")
    for name, text in {"Dockerfile": TWO_STAGES, ".dockerignore": "**/*.log", "src/a": "one", "src/b.log": "x"}.items():
        programs.write(folder / name, text)
    return folder


@builds
def test_a_dockerfile_of_two_stages_runs_from_the_command_line_with_its_settings(project):
    script = 'cat product; echo " $GREETING"; id -u; echo $HOME; ls /src'
    result = programs.run(*BOXWOOD, "exec", "--image", "Dockerfile", "sh", "-c", script, cwd=project)
    assert result.stdout == "ONE héllo there\n1234\n/opt\n", result.stderr
    assert "Image.dockerfile('Dockerfile')" in programs.run(*BOXWOOD, "images").stdout


@builds
def test_it_is_built_again_only_when_what_it_reads_has_changed(project, tmp_path):
    first = build(Image.dockerfile(project))
    os.utime(project / "src/a", (1, 1))
    for name in ("src/b.log", "logs/not-copied"):
        programs.write(project / name, "changed")
    saved_on_windows = tmp_path / "elsewhere"
    saved_on_windows.write_text(TWO_STAGES, encoding="utf-8-sig", newline="\r\n")
    (project / ".dockerignore").write_text("**/*.log\n\n", encoding="utf-8-sig", newline="\r\n")
    assert build(Image.dockerfile(saved_on_windows, context=project)) == first
    (project / "src/a").write_text("two")
    assert files_of(Image.dockerfile(saved_on_windows, context=project)) == {"opt/app/product": b"TWO"}


@builds
def test_it_starts_from_a_layout_whose_content_counts_or_from_a_registry(tmp_path):
    layout = bare_layout(tmp_path)
    image = Image.dockerfile(programs.write(tmp_path / "context/Dockerfile", f"FROM oci:{layout}:v1"))
    first = build(image)
    assert programs.run("umoci", "config", "--image", f"{layout}:v1", "--config.user=5").returncode == 0
    assert build(image) != first
    with serving_registry(tmp_path) as address:
        push(layout, f"{address}/team/bare:v1")
        programs.write(tmp_path / "context/Dockerfile", f"FROM {address}/team/bare:v1")
        assert files_of(image).keys() == {"app/echo", "app/wget"}


@builds
def test_apt_works_on_a_dockerfile_that_has_no_python(tmp_path):
    with closing(Workspace()) as workspace:
        layout = make_layout(tmp_path / "layout", debian.base(workspace) / rootfs.ARCHIVE)
    text = f"FROM oci:{layout}:v1\nRUN rm /usr/bin/python*\nUSER nobody"
    image = Image.dockerfile(programs.write(tmp_path / "Dockerfile", text)).apt("jq")
    with boxwood.sandbox(Machine(image=image)) as box:
        assert box.exec("echo [7] | jq .[0]; whoami; which python3").stdout == b"7\nnobody\n"


@builds
@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (
            "FROM scratch\nCOPY sh /bin/\nRUN printf '\\033[2Jit %s\\n' broke; exit 3",
            r"(?s)\\x1b\[2Jit broke.*exit status 3",
        ),
        ("FROM scratch\nCOPY missing /", "missing.*no such file"),
        ("FROM scratch\nCOPY src/b.log /", "b.log"),
        ("FROM scratch\nFROBNICATE", "Unknown instruction.*FROBNICATE"),
        ("", "no contents|no instructions|no FROM"),
        ("F\0R\0O\0M\0", "must be text in UTF-8"),
    ],
    ids=["run", "missing", "ignored", "unknown", "empty", "utf-16"],
)
def test_a_failure_shows_the_builders_error_and_leaves_nothing(project, text, complaint):
    (project / "Dockerfile").write_text(text)
    before = [item.folder for item in inventory.listing()]
    with closing(Workspace()) as workspace:
        with pytest.raises(StartFailed, match=complaint):
            steps.build_image(workspace, steps_of(Image.dockerfile(project)))
        assert list(Path("/var/tmp").glob(f"boxwood-{workspace.id}-*/*")) == []
    assert [item.folder for item in inventory.listing()] == before


@builds
def test_a_build_that_is_interrupted_leaves_no_process_and_no_file(project):
    (project / "Dockerfile").write_text("FROM scratch\nCOPY sh /bin/\nRUN mkdir -m 700 /a; chown 7 /a; exec sleep 600")
    with programs.running(*BOXWOOD, "exec", "--image", project, "true") as program:
        until(lambda: any(command_of(each) == ["sleep", "600"] for each in programs.descendants(program.pid)))
        builders = programs.descendants(program.pid)
        (kit,) = {Path(word[7:]).parent for each in builders for word in command_of(each) if word[:7] == "--file="}
        program.send_signal(signal.SIGINT)
        program.wait(60)
    assert (programs.survivors(builders), kit.parent.exists()) == ([], False)


@builds
def test_a_missing_file_or_context_is_named(project):
    with pytest.raises(StartFailed, match=r"cannot read .*/src/Dockerfile: No such file"):
        build(Image.dockerfile(project / "src"))
    with pytest.raises(StartFailed, match=r"context='.*/gone'\): its context, .* is not a folder"):
        build(Image.dockerfile(project, context=project / "gone"))


def test_the_hosts_settings_for_registries_are_kept_and_dockers_defaults_fill_the_gaps(tmp_path, monkeypatch):
    monkeypatch.setenv("CONTAINERS_REGISTRIES_CONF", str(file := tmp_path / "registries.conf"))
    file.write_text('[[registry]]\nlocation = "localhost:1"\nblocked = true')
    assert tomllib.loads(dockerfile.registries("FROM localhost:1/a\nCOPY --from=localhost:2/b / /")) == {
        "unqualified-search-registries": ["docker.io"],
        "registry": [{"location": "localhost:1", "blocked": True}, {"location": "localhost:2", "insecure": True}],
    }
    file.write_text("unqualified-search-registries = []")
    assert tomllib.loads(dockerfile.registries("FROM node")) == {"unqualified-search-registries": []}
    file.write_text("[[")
    with pytest.raises(StartFailed, match=f"cannot read {file}"):
        dockerfile.registries("")


EVERYTHING = "a.md b.py docs/c.md docs/deep/d.md"


@pytest.mark.parametrize(
    ("text", "ignored", "read"),
    [
        ("RUN true", "", ""),
        ("copy --chown=1:1 /b.py ../a.md /x/", "", "a.md b.py"),
        ('ADD ["docs/deep", "/x"]', "", "docs/deep/d.md"),
        ("COPY *.md \\\n# between\n\n b.py /x/", "", "a.md b.py"),
        ("COPY --from=builder . /x\nRUN --mount=type=cache,target=/c true", "", ""),
        ("COPY $NAME /x", "", EVERYTHING),
        ("COPY link /x", "", EVERYTHING),
        ("RUN --mount=target=/x true", "", EVERYTHING),
        ("COPY . /x", "*.md", "b.py docs/c.md docs/deep/d.md"),
        ("COPY . /x", "# b.py\n**/*.md", "b.py"),
        ("COPY . /x", " /docs/ \n!docs/deep/?.m[a-d]", "a.md b.py docs/deep/d.md"),
        ("COPY . /x", "*\n!**.md\na.md", "docs/c.md docs/deep/d.md"),
    ],
)
def test_the_files_that_count_are_those_that_are_copied_and_not_ignored(tmp_path, text, ignored, read):
    for name in EVERYTHING.split():
        programs.write(tmp_path / name, "")
    (tmp_path / "link").symlink_to("docs")
    files = build_context.files(tmp_path, text, ignored)
    assert [str(each.relative_to(tmp_path)) for each in files if each.is_file()] == read.split()


def test_the_command_line_tells_a_dockerfile_from_an_image(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("node/Dockerfile", "layout/Dockerfile", "layout/oci-layout"):
        programs.write(tmp_path / name, "")
    for name in ("Dockerfile", "ci/Dockerfile.test", "api.Dockerfile", "Containerfile", "./node"):
        assert container_images.named(name) == Image.dockerfile(name)
    for name in ("node", "./layout", "Dockerfile.tar", "team/app:v1.dockerfile"):
        assert container_images.named(name) == Image.oci(name)
