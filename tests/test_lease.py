"""One process at a time writes an output, on a disk and on S3."""

import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from services import AWS, Services, destroy, free_port, wait_for

from grlora.errors import InputError
from grlora.store import lease
from grlora.store.folder import Folder
from grlora.store.lease import leased

HOLD = """
import signal, sys
from grlora.store import folder, lease
if sys.argv[2] == "elsewhere":
    lease._machine, lease.RENEW_SECONDS = lambda: "another host", 0.1
with lease.leased(folder.Folder.at(sys.argv[1])):
    print("held", flush=True)
    signal.pause()
"""


@pytest.fixture(scope="module")
def s3():
    """The options of a URI on a loopback server that has a bucket, without the scheme."""
    with Services() as started, pytest.MonkeyPatch.context() as patch:
        for name, value in AWS.items():
            patch.setenv(name, value)
        started.server(port := free_port(), "moto.server", "--host", "127.0.0.1")
        options = f"?endpoint_override=127.0.0.1:{port}&region=us-east-1"
        Folder.at(f"s3://bucket{options}&scheme=http&allow_bucket_creation=true").system.create_dir("bucket")
        yield options


@pytest.fixture(params=["disk", "s3"])
def output(request, tmp_path):
    if request.param == "disk":
        return str(tmp_path / "out")
    return f"s3://bucket/{tmp_path.name}{request.getfixturevalue('s3')}&scheme=http"


@pytest.mark.parametrize("where", ["here", "elsewhere"])
def test_a_living_holder_keeps_others_out_and_a_killed_one_does_not(where, output, services, monkeypatch):
    holder = services.start(sys.executable, "-c", HOLD, output, where)
    wait_for(lambda: "held" in holder.log.read_text())
    with (
        pytest.raises(InputError, match=f"Another process is writing .*process {holder.pid}"),
        leased(Folder.at(output)),
    ):
        pass
    destroy(holder)
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 2 if where == "elsewhere" else 10**6)
    with leased(Folder.at(output)) as folder:
        folder.write("run.json", b"{}")
    assert Folder.at(output).names() == ["run.json"]


def test_writers_that_start_together_never_overlap(output):
    inside, overlaps, together = [], [], threading.Barrier(4)

    def write(index):
        together.wait()
        with suppress(InputError), leased(Folder.at(output)):
            inside.append(index)
            time.sleep(0.2)
            overlaps.append(len(inside))
            inside.remove(index)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, range(4)))
    assert set(overlaps) == {1}


def test_a_holder_that_slept_through_its_lease_writes_no_more(output, monkeypatch):
    monkeypatch.setattr(lease, "RENEW_SECONDS", 10**6)
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 0.5)
    with leased(Folder.at(output)) as sleeper:
        time.sleep(2)  # S3 gives times to the second.
        with leased(Folder.at(output)), pytest.raises(InputError, match="took over"):
            (sleeper / "rows").write("00001.json", b"{}")


@pytest.mark.parametrize("arguments", ["data {}", "report {}"])
def test_an_endpoint_without_tls_is_told_its_scheme(arguments, s3, grlora):
    status, _, errors = grlora(*arguments.format(f"s3://bucket/out{s3}").split())
    assert status == 2 and "add &scheme=http" in errors
