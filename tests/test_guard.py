"""A check never costs a file: however the script writes, and however the check ends."""

import os
import pty
import shutil
import signal
import sqlite3
import subprocess
import sys
import tempfile
import termios
import textwrap
import time
from contextlib import closing, suppress
from pathlib import Path

import psutil
import pytest
import trees

from tracelab.scripts.hooks import FileChange
from tracelab.scripts.journal import Journal
from tracelab.scripts.restore import restore
from tracelab.scripts.saving import Saver

TESTS = Path(__file__).parent
OLD, BIG = b"a week of training\n", b"weights " * 2**18
FILES = {"best.pt": BIG, "log": OLD, "runs/1/events": OLD, "../elsewhere/data": OLD}
UNSEEN = "the system does not show"
both_routes = pytest.mark.parametrize("route", ["kernel", "hooks"])
HEAD = """
import atexit, mmap, os, shutil, signal, sqlite3, subprocess, sys, time
from pathlib import Path
def pause():
    print("paused", os.getpid(), os.getppid(), flush=True)
    sys.stdin.readline()
def damage():
    Path("best.pt").write_text("three steps")
    Path("log").write_text("step 1")
    shutil.rmtree("runs")
    os.remove("../elsewhere/data")
    os.makedirs("new/folder")
    Path("new/folder/last.pt").write_text("three steps")
"""


class Project:
    """A folder with old files, and scripts that run there under the supervisor."""

    def __init__(self, top, route):
        self.top, self.route, self.folder = top, route, top / "tree" / "work"
        self.environment = os.environ | {
            "PYTHONPATH": os.pathsep.join([str(TESTS), str(TESTS.parent)]),
            "XDG_STATE_HOME": str(top / "state"),
            "TRACELAB_SECCOMP": str(int(route == "kernel")),
        }
        self.started = []
        self.add(FILES)

    def add(self, files):
        trees.make(self.folder, files)
        self.before = self.state()

    def state(self):
        return trees.state(self.top / "tree")

    def start(self, body, **options):
        script = self.top / f"script{len(self.started)}.py"
        script.write_text(HEAD + textwrap.dedent(body))
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        command = [sys.executable, str(TESTS / "guarded_script.py"), str(script)]
        options = pipes | {"start_new_session": True, "text": True} | options
        process = subprocess.Popen(command, cwd=self.folder, env=self.environment, **options)
        self.started.append(process)
        return process

    def pause(self, body):
        """The command, the script and the supervisor, when the script has reached `pause()`."""
        process = self.start(body)
        words = process.stdout.readline().split()
        assert words[:1] == ["paused"], process.communicate()
        return process, *(psutil.Process(int(word)) for word in words[1:])

    def end(self, process, status=0):
        out, err = process.communicate("\n" if process.stdin else None, timeout=120)
        if self.route == "kernel" and UNSEEN in err:
            pytest.skip("This system refuses the seccomp filter.")
        assert process.returncode == status, err
        return (out or "") + err

    def run(self, body):
        return self.end(self.start(body))

    def assert_as_before(self):
        assert self.state() == self.before
        assert not list((self.top / "state" / "tracelab").iterdir())


@pytest.fixture
def route():
    return "kernel"


@pytest.fixture
def project(tmp_path, route):
    project = Project(tmp_path, route)
    yield project
    for process in project.started:
        process.kill()


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def is_gone(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


@both_routes
def test_every_way_to_write(project):
    with closing(sqlite3.connect(project.folder / "runs.db")) as database:
        database.executescript("create table runs (n); insert into runs values (1)")
    (project.folder / "empty").mkdir(0o750)
    (project.folder / "latest").symlink_to("runs/1")
    (project.folder / "outside").symlink_to("../elsewhere/data")
    os.link(project.folder / "best.pt", project.folder / "twin.pt")
    project.add(dict.fromkeys([*"abcdefghijklm", "shell/x/y", "tree/x", "caf\udce9 \n"], OLD))
    said = project.run("""
        import multiprocessing
        Path("best.pt").write_text("new")
        assert Path("twin.pt").read_text() == "new"
        with open("log", "a+") as file:
            file.write("more"); file.seek(0)
            assert file.read() == "a week of training\\nmore"
        with open("a", "r+b") as file:
            mmap.mmap(file.fileno(), 0)[:3] = b"new"
        here = os.open("runs", os.O_RDONLY)
        os.write(os.open("1/events", os.O_WRONLY | os.O_TRUNC, dir_fd=here), b"new")
        os.rename("1", "2", src_dir_fd=here, dst_dir_fd=here)
        Path("runs/2/events").write_text("newer")
        os.truncate("b", 1); os.chmod("c", 0o400); os.utime("d", (1, 1))
        os.replace("e", "f"); Path("f").write_text("new")
        os.link("g", "g2"); Path("g2").write_text("new")
        os.remove("h"); os.makedirs("h/now/a/folder"); os.chmod("h", 0o500)
        os.rmdir("empty"); Path("empty").touch()
        os.remove("latest"); os.symlink("runs/2", "latest")
        Path("outside").write_text("new"); Path("caf\\udce9 \\n").write_text("new")
        Path("tree/data").touch(); shutil.rmtree("tree"); os.symlink("../elsewhere", "tree")
        database = sqlite3.connect("runs.db")
        database.executescript("pragma journal_mode=wal; delete from runs")
        assert os.system("rm -rf shell && echo new > i; mv j k; mkdir -p p/q; cp l p/q") == 0
        subprocess.run([sys.executable, "-c", "open('l', 'w')"], check=True)
        worker = multiprocessing.get_context("fork").Process(target=os.remove, args=["m"])
        worker.start(); worker.join()
        assert not os.path.exists("m") and Path("i").read_text() == "new\\n"
        with open(os.devnull, "w") as file, open("/dev/stdout", "w") as out:
            file.write("nothing"); out.write("printed\\n")
    """)
    project.assert_as_before()
    assert "printed\n" in said and (UNSEEN in said) == (project.route == "hooks")
    assert (
        "put back a, b, best.pt, c, " in said and "removed the new g2, h/now, p, runs.db-" in said
    )


def test_writers_that_nobody_listed(project):
    project.run("""
        import ctypes, socket
        libc = ctypes.CDLL(None)
        libc.write(libc.creat(b"log", 0o600), b"new", 3)
        assert libc.renameat2(-100, b"runs", -100, b"../elsewhere", 2) == 0
        Path("runs/data").write_text("new")
        assert os.system("sed -i s/week/day/ ../elsewhere/1/events") == 0
        assert os.system("find . -name '*.pt' -delete") == 0
        os.mkdir("new"); os.mkfifo("new/pipe"); socket.socket(socket.AF_UNIX).bind("new/socket")
        Path(f"/proc/self/fd/{os.open('../elsewhere/1/events', os.O_RDONLY)}").write_text("new")
    """)
    project.assert_as_before()


RANDOM_CHANGES = """
import random
def name():
    return os.path.join(top, *random.choices("abc", k=random.randint(1, 3)))
def write(mode):
    with open(name(), mode) as file:
        file.write(str(random.random()))
changes = [
    *(lambda mode=mode: write(mode) for mode in ["w", "a", "r+", "x"]),
    *(lambda f=f: f(name()) for f in [os.remove, os.rmdir, os.makedirs, shutil.rmtree]),
    *(lambda f=f: f(name(), name()) for f in [os.rename, os.rename, os.link, shutil.copy]),
    lambda: os.symlink(os.path.abspath(name()), name()),
    lambda: os.truncate(name(), 2),
    lambda: os.chmod(name(), random.choice([0o700, 0o755])),
    lambda: os.utime(name(), (5, 5)),
]
for top in map(str, range(20)):
    random.seed(top)
    for _ in range(60):
        try:
            random.choice(changes)()
        except OSError as error:
            print(error.errno)
    for path in sorted(Path(top).rglob("*")):
        print(path, oct(path.lstat().st_mode), path.is_file() and path.read_bytes())
"""


@both_routes
def test_random_changes_look_as_under_python_and_are_undone(project):
    names = ["a/a/a", "a/a/b", "a/b", "b/a", "b/c/c", "c"]
    project.add({f"{top}/{name}": name.encode() for top in range(20) for name in names})
    twin = shutil.copytree(project.folder, project.top / "twin")
    plain = subprocess.check_output([sys.executable, "-c", HEAD + RANDOM_CHANGES], cwd=twin)
    assert project.run(RANDOM_CHANGES).partition("tracelab: ")[0] == plain.decode()
    project.assert_as_before()


WITH_WORKER = """
    damage()
    code = "f = open('log', 'ab', 0); print(flush=True)\\nwhile f.write(b'.'): time.sleep(0.001)"
    words = [sys.executable, "-c", "import time; " + code]
    subprocess.Popen(words, stdout=subprocess.PIPE, start_new_session=True).stdout.readline()
    atexit.register(print, "cleaned up")
    try:
        pause()
        os._exit(7)
    finally:
        print("cleaned up")
"""


@pytest.mark.parametrize(
    ("route", "target", "number", "status"),
    [
        ("kernel", "nobody", 0, 2),
        ("kernel", "group", signal.SIGINT, 130),
        ("kernel", "command", signal.SIGTERM, 143),
        ("kernel", "group", signal.SIGHUP, 129),
        ("kernel", "script", signal.SIGKILL, 2),
        ("kernel", "command", signal.SIGKILL, -9),
        ("kernel", "group", signal.SIGKILL, -9),
        ("kernel", "supervisor", signal.SIGKILL, 137),
        ("hooks", "group", signal.SIGKILL, -9),
        ("hooks", "supervisor", signal.SIGKILL, 137),
    ],
)
def test_every_way_to_end(project, target, number, status):
    command, script, supervisor = project.pause(WITH_WORKER)
    (worker,) = script.children()
    pids = {"command": command.pid, "script": script.pid, "supervisor": supervisor.pid}
    if number:
        os.kill(pids.get(target, -command.pid), number)
        command.wait()
    said = project.end(command, status)
    project.assert_as_before()
    assert is_gone(worker) and "cleaned up" not in said
    assert "put back best.pt, log, runs and " in said and "removed the new new." in said


@both_routes
def test_the_next_check_recovers_and_keeps_newer_work(project):
    command, script, supervisor = project.pause("damage(); os.mkdir('last'); pause()")
    assert "killed" not in project.run("")  # A check that still runs is left alone.
    for process in (supervisor, command):
        process.send_signal(signal.SIGSTOP)
    for process in (command, script, supervisor):
        process.kill()
    wait_until(lambda: is_gone(supervisor))
    (project.folder / "best.pt").write_text("trained since")
    (project.folder / "new" / "mine").write_text("written since")
    said = project.run("assert Path('log').read_text() == 'a week of training\\n'")
    assert "earlier check" in said and "best.pt.before-check" in said
    assert (project.folder / "best.pt").read_text() == "trained since"
    assert os.listdir(project.folder / "new") == ["mine"]
    shutil.rmtree(project.folder / "new")
    os.replace(project.folder / "best.pt.before-check", project.folder / "best.pt")
    project.before["work"] = project.state()["work"]
    project.assert_as_before()


def test_the_work_of_another_program_stays(project):
    folder = project.folder
    with open(folder / "log", "ab", buffering=0) as log, open(folder / "runs/1/events", "r+b"):
        command, *_ = project.pause("""
            try:
                open("runs/1/events", "r+")
            except OSError as error:
                print(error, file=sys.stderr)
            damage()
            Path("last.pt").write_text("three steps")
            pause()
            Path("last.pt").write_text("four steps")
        """)
        log.write(b"step 9000")
        for name in ["best.pt", "last.pt", "new/folder/real.pt", "other"]:
            (folder / name).write_text("real")
        said = project.end(command)
    assert "another program has it open" in said and "busy" in said
    found = {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}
    assert found == dict.fromkeys(
        ["best.pt", "last.pt", "new/folder/real.pt", "other"], b"real"
    ) | {
        "best.pt.before-check": BIG,
        "log": OLD + b"step 9000",
        "runs/1/events": OLD,
    }


@both_routes
def test_the_file_that_stdout_leads_to_keeps_the_output(project):
    with open(project.folder / "log", "a") as log:
        body = "print('one', flush=True); print('two', file=open('log', 'a'), flush=True)"
        project.end(project.start(body, stdout=log))
    assert (project.folder / "log").read_bytes() == OLD + b"one\ntwo\n"


def test_a_terminal_stays_one_and_gets_its_echo_back(project):
    ours, theirs = pty.openpty()
    project.environment["TERM"] = "dumb"
    body = """
        import tty
        assert all(map(os.isatty, (0, 1))) and os.tcgetpgrp(0) == os.getpgrp()
        print(input().upper(), file=sys.stderr)
        tty.setraw(0)
    """
    # The first terminal that a new session opens becomes its own.
    name = os.ttyname(theirs)
    command = project.start(
        body, stdin=theirs, stdout=theirs, preexec_fn=lambda: open(name).close()
    )
    os.write(ours, b"typed\n")
    assert "TYPED" in project.end(command)
    assert termios.tcgetattr(theirs)[3] & termios.ECHO
    os.close(ours)
    os.close(theirs)


def test_a_cache_is_kept_whole_or_put_back_whole(project):
    project.environment |= {"HF_HUB_CACHE": "../hub", "TORCH_HOME": "../torch"}
    project.add({"../hub/.locks/a": b"", "../hub/a/blob": OLD, "../torch/hub/index": OLD})
    project.run("""
        for name in ["../hub/.locks/a", "../hub/a/new", "../torch/hub/new", "../torch/hub/index"]:
            Path(name).write_text("new")
    """)
    after = project.state()
    assert {name for name in after if after[name] != project.before.get(name)} == {
        "hub/a",
        "hub/a/new",
    }


@pytest.mark.skipif(not os.path.isdir("/dev/shm"), reason="It needs a second file system.")
def test_a_big_file_on_another_file_system_is_not_copied(project):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as other:
        trees.make(other, {"best.pt": BIG})
        before = trees.state(other)
        with open(Path(other, "best.pt"), "rb") as old:
            command, *_ = project.pause(f"Path({other!r}, 'best.pt').write_text('new'); pause()")
            assert old.read() == BIG
        project.end(command)
        assert trees.state(other) == before


def test_a_file_that_cannot_be_saved_is_not_written(project):
    command, _, supervisor = project.pause("""
        pause()
        try:
            open("best.pt", "r+")
        except OSError as error:
            print("refused:", error)
    """)
    supervisor.rlimit(psutil.RLIMIT_FSIZE, (2**16, 2**16))
    said = project.end(command)
    assert "refused: [Errno 27]" in said and "best.pt, which cannot be saved first" in said
    project.assert_as_before()


def test_a_file_system_without_hard_links_gets_copies(tmp_path, monkeypatch):
    def refuse(*args, **kwargs):
        raise PermissionError(1, "Operation not permitted")

    trees.make(tree := tmp_path / "tree", {"a": OLD, "b": BIG})
    (tmp_path / "journal").mkdir()
    monkeypatch.setattr(os, "link", refuse)
    saver = Saver(Journal(str(tmp_path / "journal")), print)
    before = trees.state(tree)
    saver.prepare(FileChange("move", [str(tree / "a"), str(tree / "b")]))
    os.replace(tree / "a", tree / "b")
    assert restore(saver.journal)[0].startswith("put back")
    after = trees.state(tree)
    for name in "ab":
        del before[name][3], after[name][3]  # A copy has another inode.
    assert after == before
