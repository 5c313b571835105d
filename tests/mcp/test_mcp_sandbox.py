"""The sandbox's tools, in real VMs that start from the interpreter's image. Most share one server."""

import base64

import pytest
from mcp import MCPError

from boxwood import Snapshots
from boxwood.mcp.snapshots import MAX_SNAPSHOTS
from boxwood.mcp.tool import MAX_IMAGES, MAX_TEXT_CHARS

from support import mcp_clients, programs

pytestmark = [pytest.mark.vm, pytest.mark.timeout(600)]

PANIC = "echo c > /proc/sysrq-trigger"


@pytest.fixture(scope="module")
def shown(tmp_path_factory):
    return programs.write(tmp_path_factory.mktemp("shown") / "note", "from the host").parent


@pytest.fixture(scope="module")
def client(shown):
    with mcp_clients.over_stdio(f"--mount={shown}:/shown", "--env=COLOUR=green", "--cwd=/tmp", mode="legacy") as client:
        yield client


def test_a_command_gives_its_output_and_its_exit_code(client):
    assert client.text("run_command", command="cat; pwd; echo $COLOUR") == "/tmp\ngreen\n[Exit code 0]"
    failed = client.error("run_command", command=r"printf 'é\377'; echo no >&2; exit 3")
    assert failed == "é\ufffd\n[stderr]\nno\n[Exit code 3]"
    assert client.error("run_command", command="echo a; sleep 99", timeout=1).endswith("[Killed after 1 s]")
    client.text("run_command", command="sleep 98 &")
    client.text("run_command", command="pkill -x sleep")


def test_python_keeps_its_variables_and_shares_the_files(client):
    assert client.text("run_python", code="x = 6\nopen('made', 'w').write('here');") == "(no output)"
    assert client.error("run_python", code="print('a')\n1 / 0").endswith("ZeroDivisionError: division by zero")
    assert "the variables are kept" in client.error("run_python", code="while True: pass", timeout=0.5)
    assert client.text("run_python", code="import os\nprint(os.environ['COLOUR'])\nx * 7") == "green\n42"
    assert client.text("read_file", path="/tmp/made") == "here"


def test_a_picture_that_a_cell_shows_is_an_image_and_so_is_a_file_that_holds_one(client):
    code = "import PIL.Image\npicture = PIL.Image.new('RGB', (2, 2))\npicture"  # Matplotlib is far slower to import.
    (image,) = client.call("run_python", code=code).content[1:]
    assert (image.mime_type, base64.b64decode(image.data)[:4]) == ("image/png", b"\x89PNG")
    client.text("run_command", command=f"echo {image.data} | base64 -d > picture")
    assert client.call("read_file", path="picture").content[1:] == [image]
    text, *images = client.call("run_python", code=f"for _ in range({MAX_IMAGES + 2}): display(picture)").content
    assert (len(images), "Images left out: 2" in text.text) == (MAX_IMAGES, True)


def test_files_are_written_edited_read_and_listed(client):
    assert client.text("write_file", path="a/$(b) é", content="one\ntwo\n") == "Wrote 8 bytes to /tmp/a/$(b) é."
    client.text("run_command", command="chmod +x a/*; mkdir a/folder; ln -s folder a/link")
    edits = [client.begin("edit_file", path="a/$(b) é", old_text=old, new_text=old.upper()) for old in ("one", "two")]
    assert [each.result().is_error for each in edits] == [False, False]
    assert client.text("run_command", command="test -x a/*é && cat a/*é") == "ONE\nTWO\n[Exit code 0]"
    assert client.text("read_file", path="a/$(b) é", first_line=2) == "TWO\n[Lines 2 to 2 of 2]"
    assert client.text("list_files", path="a") == "$(b) é  (8 bytes)\nfolder/\nlink -> 'folder'"
    assert client.text("write_file", path="~/empty", content="") == "Wrote 0 bytes to /root/empty."


@pytest.mark.parametrize(
    ("tool", "arguments", "cause"),
    [
        ("read_file", {"path": "missing"}, "No such file"),
        ("read_file", {"path": "/tmp"}, "Is a directory"),
        ("read_file", {"path": "/bin/true"}, "neither UTF-8 text nor an image"),
        ("read_file", {"path": "a\0b"}, "NUL"),
        ("list_files", {"path": "/bin/true"}, "Not a directory"),
        ("edit_file", {"path": "/etc/passwd", "old_text": "", "new_text": "a"}, "old_text"),
        ("run_command", {}, "command"),
        ("run_command", {"command": "true", "timeout": -1}, "timeout"),
        ("run_command", {"command": "true", "user": "root"}, "unknown field `user`"),
        ("restore_snapshot", {"number": 99}, "no snapshot 99"),
    ],
)
def test_a_wrong_call_is_a_tool_error_that_names_the_cause(client, tool, arguments, cause):
    assert cause in client.error(tool, **arguments)


def test_an_unknown_tool_is_refused(client):
    with pytest.raises(MCPError, match="no tool named 'mount'"):
        client.call("mount")


@pytest.mark.parametrize(
    ("tool", "arguments"),
    [
        ("run_command", {"command": "cat long"}),
        ("run_python", {"code": "print(open('long').read(), end='')"}),
        ("read_file", {"path": "long"}),
    ],
)
def test_long_output_is_cut_in_the_middle_and_says_so(client, tool, arguments):
    client.text("run_command", command="test -e long || seq 300000 > long")
    text = client.text(tool, **arguments).removesuffix("\n[Exit code 0]")
    assert (text[:4], text[-7:]) == ("1\n2\n", "\n300000")
    assert f"[{1_988_895 - MAX_TEXT_CHARS:,} characters left out]" in text
    assert len(text) < MAX_TEXT_CHARS + 100


def test_the_machine_has_what_the_flags_gave_it_and_the_model_is_told(client, shown):
    assert client.text("read_file", path="/shown/note") == "from the host"
    assert "Read-only" in client.error("write_file", path="/shown/note", content="changed")
    assert "No such file" in client.error("read_file", path=f"/shown/../{shown}/note")
    assert (shown / "note").read_text() == "from the host"
    assert "no network. These folders are mounted from the user's computer: /shown (read" in client.client.instructions


def cancel_a_command_and_a_cell(client):
    running = client.begin("run_command", command="echo $$ > /tmp/pid; echo under way; exec sleep 999")
    client.wait_for_news("under way")
    running.cancel()
    client.text("run_command", command="while kill -0 $(cat /tmp/pid); do sleep 0.05; done")
    running = client.begin("run_python", code="import time\nkept = 1\nprint('computing')\ntime.sleep(999)")
    client.wait_for_news("computing")
    running.cancel()
    assert client.text("run_python", code="kept") == "1"


def test_a_long_call_reports_its_last_line_and_can_be_cancelled(client):
    cancel_a_command_and_a_cell(client)


def test_a_snapshot_brings_back_files_and_variables_even_after_a_crash(client):
    def state():
        return client.text("run_python", code="import os\nglobals().get('state'), os.path.exists('state')")

    client.text("run_python", code="state = open('state', 'w').write('a')")
    assert client.text("take_snapshot").startswith("Took snapshot 1.")
    client.text("run_python", code="import os\nstate = os.remove('state')")
    cut_short = client.begin("run_command", command="echo waiting; sleep 999")
    client.wait_for_news("waiting")
    client.text("restore_snapshot", number=1)
    assert "a snapshot was restored" in cut_short.result().content[0].text
    assert state() == "(1, True)"
    for tool, arguments in (("run_command", {"command": PANIC}), ("run_python", {"code": f"!{PANIC}"})):
        error = client.error(tool, **arguments)
        assert error.startswith("The sandbox crashed")
        assert error.endswith("were lost. The next call gets a clean sandbox. Snapshots that can be restored: 1.")
        assert state() == "(None, False)"
    client.text("restore_snapshot", number=1)
    assert state() == "(1, True)"


def taken():
    return [each.id for each in Snapshots() if each.box == "sandbox" and "ipython" in each.image]


def test_only_the_latest_snapshots_are_kept(client):
    number, first = int(client.text("take_snapshot").split()[2].rstrip(".")), taken()[-1]
    for _ in range(MAX_SNAPSHOTS):
        client.text("take_snapshot")
    assert f"can be restored: {number + 1}, " in client.error("restore_snapshot", number=number)
    assert first not in taken()


def machines_of(server):
    return [each for each in programs.descendants(server.pid) if each.name().startswith("qemu")]


def test_over_http_the_user_and_the_time_limit_hold_and_nothing_outlives_the_server():
    before = taken()
    with (
        mcp_clients.http_server("--user=nobody", "--cwd=/tmp", "--timeout=15") as (server, url, token),
        mcp_clients.over_http(url, token) as client,
    ):
        assert client.text("run_command", command="whoami") == "nobody\n[Exit code 0]"
        assert client.text("run_python", code="import os\nos.getuid()") == "65534"
        assert "Permission denied" in client.error("write_file", path="/etc/motd", content="")
        too_long = client.begin("run_command", command="sleep 999", timeout=999)
        cancel_a_command_and_a_cell(client)
        client.text("take_snapshot")
        assert taken() != before
        assert too_long.result().content[0].text == "[Killed after 15 s]"
        machines = machines_of(server)
        server.terminate()
        assert server.wait(60) == 0
    assert machines
    assert programs.survivors(machines) == []
    assert taken() == before
