"""Trees declared in TOML, and `boxwood check`."""

import dataclasses
import inspect
import re
import sys
import tomllib

import pytest
from typer.testing import CliRunner

import boxwood
from boxwood import Allow, Backoff, BoxwoodError, Child, Image, Keyed, Machine, Mount, Network, Pool, Secret, Supervisor
from boxwood.cli import app
from boxwood.supervisors.declaring.target import load_tree

from support import programs
from support.programs import BOXWOOD, EXAMPLES

ACTORS = """
    from boxwood import *

    class Größe(Box):
        def __init__(self, count: int = 0, label: str = ""): ...

    class Host(Actor): ...

    small = Machine(memory_mib=128)
    branch = Supervisor("branch", [Child("leaf", Host)])
"""
EVERYTHING = '''
version = 1
name = "木"
strategy = "rest_for_one"
max_restarts = 9
restart_window = 2.5
auto_shutdown = "any_significant"
backoff = { initial = 0.5, maximum = 8 }

[[children]]
name = "größe"
cls = "akteure_ü.py:Größe"
args = [3]
kwargs = { label = """two
lines""" }
restart = "transient"
significant = true
start_timeout = 1
shutdown_timeout = 2
handler_timeout = 3
mailbox_size = 4
redeliver = 5
concurrency = 6
allow = { send = ["a"], publish = ["b.*"], subscribe = ["c"] }

[children.machine]
image = [
    { oci = "oci:layout:v1" },
    { use_config = true },
    { apt = ["git"] },
    { pip = ["a", "b"] },
    { copy = { src = "données", dest = "/opt/" } },
    { run = "true" },
]
memory_mib = 512
cpus = 2
disk_mib = 1024
user = "1000:100"
env = { A = "1", B = { env = "FOR_THE_TEST" } }
network = { allow = ["example.com"], ports = { 80 = 8080 } }
mounts = [{ host_path = "données", guest_path = "/data", read_only = false }]
secrets = [{ name = "KEY", value = { env = "FOR_THE_TEST" }, hosts = ["example.com"] }]
source = ["akteure_ü.py"]
snapshot = "0123456789abcdef"

[[children]]
name = "inner"
restart = "temporary"

[[children.children]]
name = "pool"
cls = "akteure_ü:Größe"
size = 2
max_messages = 1
machine = { python = "akteure_ü.py:small" }

[[children.children]]
name = "keys"
cls = "akteure_ü:Größe"
idle = 7
max_active = 8
keep = "machine"
durable = true

[[children]]
python = "akteure_ü.py:branch"
'''
CHILD = 'name = "t"\n[[children]]\nname = "a"\ncls = "akteure_ü.py:Größe"\n'


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Where the tree is, which is not the working directory. What is imported from it is forgotten afterwards."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setenv("FOR_THE_TEST", "from the host")
    yield programs.write(tmp_path / "app/akteure_ü.py", ACTORS).parent
    for name, module in list(sys.modules.items()):
        if str(vars(module).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


def load(folder, content):
    (folder / "tree.toml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_tree("app/tree.toml")


def check(target, *options):
    result = CliRunner().invoke(app, ["check", target, *options], catch_exceptions=False)
    return result.exit_code, result.output


def fields(value):
    if isinstance(value, tuple):
        return [fields(each) for each in value]
    if isinstance(value, Child | Pool | Supervisor):
        return type(value), {each.name: fields(getattr(value, each.name)) for each in dataclasses.fields(value)}
    return value


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_however_it_was_saved_it_is_the_tree_that_python_declares(folder, encoding, newline):
    tree = load(folder, EVERYTHING.replace("\n", newline).encode(encoding))
    actors, data = sys.modules["akteure_ü"], str(folder / "données")
    base = Image.oci(f"oci:{folder}/layout:v1").use_config()
    machine = Machine(
        image=base.apt("git").pip("a", "b").copy(data, "/opt/").run("true"),
        memory_mib=512,
        cpus=2,
        disk_mib=1024,
        user="1000:100",
        env={"A": "1", "B": "from the host"},
        network=Network(["example.com"], {80: 8080}),
        mounts=[Mount(data, "/data", read_only=False)],
        secrets=[Secret("KEY", "from the host", ["example.com"])],
        source=[folder / "akteure_ü.py"],
        snapshot="0123456789abcdef",
    )
    limits = {
        "start_timeout": 1,
        "shutdown_timeout": 2,
        "handler_timeout": 3,
        "mailbox_size": 4,
        "redeliver": 5,
        "concurrency": 6,
    }
    child = Child(
        "größe",
        actors.Größe,
        args=[3],
        kwargs={"label": "two\nlines"},
        restart="transient",
        significant=True,
        machine=machine,
        allow=Allow(["a"], ["b.*"], ["c"]),
        **limits,
    )
    pool = Pool("pool", actors.Größe, 2, max_messages=1, machine=actors.small)
    keys = Keyed("keys", actors.Größe, idle=7, max_active=8, keep="machine", durable=True)
    children = [child, Supervisor("inner", [pool, keys], restart="temporary"), actors.branch]
    policy = {"max_restarts": 9, "restart_window": 2.5, "auto_shutdown": "any_significant", "backoff": Backoff(0.5, 8)}
    assert fields(tree) == fields(Supervisor("木", children, strategy="rest_for_one", **policy))


def test_that_tree_has_every_option_that_python_has():
    kinds = [Supervisor, Child, Pool, Keyed, Backoff, Allow, Machine, Network, Mount, Secret]
    options = {name for kind in kinds for name in inspect.signature(kind).parameters}
    options |= {name for name in vars(Image) if name[0] != "_"} - {"debian", "dockerfile"}
    assert options - set(re.findall(r"'(\w+)':", str(tomllib.loads(EVERYTHING)))) == set()


def test_a_dockerfile_is_a_path_or_a_table_with_its_context(folder):
    for value, image in [
        ('"ci/Dockerfile"', Image.dockerfile(folder / "ci/Dockerfile")),
        ('{ path = "ci", context = "src" }', Image.dockerfile(folder / "ci", context=folder / "src")),
    ]:
        tree = load(folder, CHILD + f"machine.image = [{{ dockerfile = {value} }}, {{ use_config = false }}]")
        assert tree.children[0].machine.image == image.use_config(False)


def test_a_name_in_a_registry_is_no_path(folder):
    tree = load(folder, CHILD + 'machine.image = [{ oci = "python:3.13" }]')
    assert tree.children[0].machine.image == Image.oci("python:3.13")


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        ('name = "t"\nchilds = []', "childs: Supervisor has no such key; did you mean children?"),
        ("", "Supervisor needs the key name"),
        ("version = 2", "version: this release of Boxwood reads version 1, not 2"),
        ("name = t", "it is not TOML: Invalid value (at line 1, column 8)"),
        ('\nname = "é"'.encode("latin-1"), "line 2 is not UTF-8"),
        ("a = " + "[" * 5000, "it is nested too deeply"),
        (CHILD.replace("[[children]]", "[children]"), "children: must be a list, not a table; did you mean [[double"),
        (CHILD + "handler-timeout = 1", '["a"].handler-timeout: Child has no such key; did you mean handler_timeout?'),
        (CHILD + "sise = 2", '["a"].sise: Child has no such key; did you mean size?'),
        (CHILD + "max_messages = 2", 'children["a"]: Pool needs the key size'),
        (CHILD + 'strategy = "one_for_all"', "strategy: Child has no such key; its keys are name, cls, args"),
        (CHILD + "machine.memory = 1", "machine.memory: Machine has no such key; did you mean memory_mib?"),
        (CHILD + 'machine.cpus = "2"', "machine.cpus: must be a whole number, not a string; did you mean 2?"),
        (CHILD + "machine.cpus = true", "machine.cpus: must be a whole number, not a boolean"),
        (CHILD + "machine.cpus = 0", '["a"].machine: cpus must be from 1 to 64, not 0'),
        (CHILD + 'significant = "yes"', "significant: must be true or false, not a string; did you mean true?"),
        (CHILD + 'allow.send = "b"', 'allow.send: must be a list, not a string; did you mean ["b"]?'),
        (CHILD + 'restart = "permenant"', "not 'permenant' (did you mean 'permanent'?)"),
        (CHILD + 'machine.image = [{ pipp = ["a"] }]', "image[0].pipp: Image has no such key; did you mean pip?"),
        (CHILD + 'machine.image = [{ run = "a" }, { oci = "b" }]', "image[1].oci: it begins an image"),
        (CHILD + 'machine.image = ["debian"]', "image[0]: a step is a table with one key"),
        (CHILD + 'machine.env.A = { env = "NOT_SET" }', "machine.env.A: the environment variable NOT_SET is not set"),
        (CHILD + 'machine.python = "akteure_ü:branch"', "is of the type Supervisor, not Machine"),
        (CHILD + "args = [1, 2, 3]", "args and kwargs do not fit Größe.__init__"),
        (CHILD.replace(":Größe", ":Grösse"), "cls: akteure_ü.py has nothing named Grösse; did you mean Größe?"),
        (CHILD.replace(":Größe", ""), 'cls: must be like "actors.py:Name"'),
        (CHILD.replace("akteure_ü", "gone"), "cls: there is no file gone.py"),
        (CHILD + '[[children]]\nname = "b"\ncls = "other/akteure_ü.py:Host"', "would both be the module akteure_ü"),
    ],
    ids=lambda value: ascii(value[-24:]),
)
def test_a_mistake_names_the_file_the_key_and_what_was_meant(folder, content, complaint):
    programs.write(folder / "other/akteure_ü.py", ACTORS)
    with pytest.raises(BoxwoodError, match=f"^app/tree.toml: .*{re.escape(complaint)}"):
        load(folder, content)


@pytest.mark.parametrize(
    "line",
    ['secrets = "31415926"', 'secrets = [{ name = "K", value = 31415926, hosts = ["a"] }]', "env.KEY = 31415926"],
)
def test_no_error_quotes_what_may_be_a_secret(folder, line):
    with pytest.raises(BoxwoodError, match="must be") as caught:
        load(folder, f"{CHILD}machine.{line}")
    assert "31415926" not in str(caught.value)


def test_check_lists_every_problem_of_a_python_tree(folder):
    programs.write(folder / "needy.py", "import rich, json, akteure_ü, boxwood\nclass Needy(boxwood.Box): ...")
    source = """
        from akteure_ü import *
        from needy import Needy

        class Odd(Actor):
            def on_receive(self, message: "Undefined"): ...

        def box(name, **machine):
            return Child(name, Größe, machine=Machine(**machine))

        tree = Supervisor("t", [
            Child("odd", Odd),
            Child("needy", Needy),
            Child("equipped", Needy, machine=Machine(image=Image.debian().pip("rich"))),
            Child("typed", Größe, args=["three"]),
            box("mounted", mounts=[Mount("gone", "/data")]),
            box("sourced", source=["gone"]),
            box("copied", image=Image.oci("./gone.tar").copy("gone", "/opt")),
            box("built", image=Image.dockerfile("Absentfile", context="nowhere")),
            box("restored", snapshot="0123456789abcdef"),
            box("leaky", env={"A": "31415926"}, secrets=[Secret("K", "31415926", ["a"])]),
            box("first", network=Network(ports=[8000])),
            box("second", network=Network(ports={80: 8000})),
        ])
    """
    programs.write(folder / "faulty.py", source)
    code, output = check("app/faulty.py", "--state-dir", "state")
    complaints = [
        "odd: messages cannot be decoded by the annotation of 'message'",
        "needy imports rich, which its box does not have",
        "typed: the argument 'count' of Größe cannot be decoded: Expected `int`, got `str`",
        "mounted cannot mount gone, which does not exist",
        "sourced: Machine(source=...) names gone, which does not exist",
        "copied: its image's step .oci needs ./gone.tar",
        "copied: its image's step .copy needs gone",
        "built: its image's step .dockerfile needs Absentfile",
        "built: its image's step .dockerfile needs nowhere",
        "0123456789abcdef",
        "leaky: the value of the secret K is in its env",
        "second: the host's port 8000 is already published by first",
    ]
    assert code == 1
    for line, complaint in zip(output.splitlines(), complaints, strict=True):
        assert line.startswith("boxwood: app/faulty.py: ")
        assert complaint in line


def test_check_does_not_pass_a_file_that_exits_as_it_is_imported(folder):
    programs.write(folder / "quitter.py", "raise SystemExit(0)")
    with pytest.raises(boxwood.BoxwoodError, match=r"cannot load app/quitter\.py: SystemExit"):
        check("app/quitter.py")


def test_check_needs_no_qemu_and_no_utf_8_locale_and_writes_nothing(tmp_path):
    tree = programs.write(tmp_path / "tree.toml", 'name = "t"\nchildren = [{ name = "é", cls = "boxwood:Box" }]')
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    result = programs.run(*BOXWOOD, "check", tree, PATH="", BOXWOOD_HOME=str(tmp_path), **ascii_only)
    assert (result.returncode, result.stdout.partition(": ")[2]) == (0, "\\xe9\n"), result.stderr
    assert list(tmp_path.iterdir()) == [tree]


@pytest.mark.vm
def test_the_example_runs_from_any_folder(tmp_path):
    result = programs.run(*BOXWOOD, "run", EXAMPLES / "shop.toml", cwd=tmp_path)
    # A log line may land between a quote and its newline.
    quotes = re.findall(r"^tea at .*?: (\d\.\d\d|refused \(\w+\))", result.stdout, re.MULTILINE)
    assert (result.returncode, quotes) == (0, ["3.60", "refused (exception)", "3.00"]), result.stdout + result.stderr
