"""The user's code runs as it would in a script, and can be ended."""

import asyncio
import operator
import signal
import subprocess
import sys
import threading

import pytest

from crucible_hydra.errors import PluginError
from crucible_hydra.plugins import host as hosts
from crucible_hydra.plugins.functions import host_for
from crucible_hydra.plugins.host import Host, PluginTimeoutError

CODE = "own_hosted"
SOURCE = """
import asyncio, os, re, signal, sqlite3, sys, threading, time

LOOP = asyncio.new_event_loop()
arrived = []

def script():
    signal.signal(signal.SIGALRM, lambda *_: 1 / 0)
    signal.setitimer(signal.ITIMER_REAL, 0.01)
    try:
        time.sleep(9)
    except ZeroDivisionError:
        loops = (LOOP, asyncio.get_event_loop())
        return [loop.run_until_complete(asyncio.sleep(0, "ran")) for loop in loops]

def count():
    global DATABASE
    DATABASE = globals().get("DATABASE") or sqlite3.connect(":memory:")
    time.sleep(0.05)
    return DATABASE.execute("select 1").fetchone()[0]

def regex():
    re.match("(a+)+$", "a" * 99 + "b")

async def async_regex():
    await asyncio.sleep(0)
    regex()

def sleep(seconds=999):
    time.sleep(seconds)
    return threading.current_thread() is threading.main_thread()

def timed_sleep(seconds):
    signal.alarm(9)
    return sleep(seconds), signal.alarm(0)

def loop_sleep(seconds):
    return LOOP.run_until_complete(asyncio.sleep(seconds, True))

async def wait():
    await asyncio.sleep(999)

async def meet(count):
    arrived.append(1)
    while len(arrived) < count:
        await asyncio.sleep(0.01)

def deaf():
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    regex()

def crash():
    os._exit(7)

def leave():
    sys.exit(3)

def crash_when_told():
    signal.signal(signal.SIGUSR1, lambda *_: crash())
    sleep()

def pid():
    return os.getpid()
"""


@pytest.fixture
def call(tmp_path, monkeypatch):
    from crucible_hydra.plugins.functions import _with_function

    (tmp_path / f"{CODE}.py").write_text(SOURCE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    host = Host()

    def submit(name, *arguments, timeout_s=60, **options):
        given = (f"{CODE}.{name}", "key", operator.call, *arguments)
        return host.submit(_with_function, *given, what=name, where="here", timeout_s=timeout_s, **options)

    return submit


def test_alarms_event_loops_and_sqlite_work_from_any_thread(call):
    assert call("script").result() == ["ran", "ran"]
    assert [future.result() for future in [call("count", overlaps=True) for _ in range(8)]] == [1] * 8
    assert CODE not in sys.modules


def test_a_call_that_hangs_is_ended_and_its_process_lives_on(call):
    pid = call("pid").result()
    for name in ("regex", "async_regex", "sleep", "wait"):
        with pytest.raises(PluginTimeoutError, match=f"{name} did not return within 0.1 s here"):
            call(name, timeout_s=0.1).result()
    assert call("pid").result() == pid


def test_a_process_that_cannot_be_told_or_has_crashed_is_replaced_and_the_queue_goes_on(call, monkeypatch):
    monkeypatch.setattr(hosts, "GRACE_S", 0.2)
    futures = [
        call(name, timeout_s=0.3 if name == "deaf" else 60) for name in ("pid", "deaf", "pid", "crash", "leave", "pid")
    ]
    assert len({future.result() for future in (futures[0], futures[2], futures[5])}) == 3
    assert isinstance(futures[1].exception(), PluginTimeoutError)
    assert "crash ended its process with status 7 here" in str(futures[3].exception())
    assert "leave raised SystemExit(3) here" in str(futures[4].exception())


def test_a_call_that_crashes_as_it_is_ended_takes_no_queued_call_with_it(call):
    hanging, queued = call("crash_when_told", timeout_s=0.3), call("pid")
    assert isinstance(hanging.exception(), PluginTimeoutError) and queued.result()


def test_time_in_the_queue_does_not_count_and_coroutines_run_side_by_side(call):
    first, slow, last = call("meet", 2, timeout_s=1), call("sleep", 1.5), call("meet", 2, timeout_s=1)
    assert (first.result(), slow.result(), last.result()) == (None, True, None)


def test_only_calls_that_wait_and_need_no_main_thread_get_threads(call):
    def results(name, count):
        return [future.result() for future in [call(name, 0.1, overlaps=True) for _ in range(count)]]

    on_main_thread = results("sleep", 40)
    assert on_main_thread[0] and not on_main_thread[-1]
    assert all(main for main, _ in results("timed_sleep", 4)) and all(results("loop_sleep", 4))


def test_a_call_that_is_no_longer_wanted_is_cancelled(call):
    futures = [call("regex", wanted=lambda: False) for _ in range(3)]
    assert all("regex was cancelled" in str(future.exception()) for future in futures) and call("pid").result()


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere SIGIO ends no process")
def test_a_stuck_worker_does_not_outlive_a_killed_parent(call):
    program = (
        "import os, signal, time, own_hosted as own; from crucible_hydra.plugins.host import Host\n"
        "host, limits = Host(), dict(what='', where='', timeout_s=99)\n"
        "print(host.submit(own.pid, **limits).result(), flush=True); host.submit(own.regex, **limits)\n"
        "time.sleep(0.2); os.kill(os.getpid(), signal.SIGKILL)"
    )
    # The worker holds stderr open, so this returns only once it has ended too.
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=60)
    assert ended.returncode == -signal.SIGKILL and int(ended.stdout)


def test_a_function_given_in_python_keeps_its_variables_and_its_thread(monkeypatch):
    monkeypatch.setattr(hosts, "GRACE_S", 0.1)
    threads, release, limits = [], threading.Event(), {"what": "It", "where": "here"}
    host = host_for([release.wait])
    for _ in range(2):
        host.submit(lambda: threads.append(threading.current_thread()), **limits, timeout_s=60).result()
    assert threads[0] is threads[1]
    with pytest.raises(PluginError, match="It did not return"):
        host.submit(release.wait, **limits, timeout_s=0.1).result()
    assert host.submit(asyncio.sleep, 0, "next", **limits, timeout_s=60).result() == "next"
    release.set()
    assert host_for(["__main__.reward"]) is host is not host_for(["os.getpid"])
