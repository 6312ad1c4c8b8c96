"""Two real jobs change a volume and their outputs at random, while processes are killed.

A model says what the store, and the other job, may hold at any moment. It goes by what they have
been seen to hold, and never by the clock, which only measures the delays.
"""

import json
import random
import time
from collections import Counter, defaultdict
from pathlib import Path

from gardu import ApiError, models
from gardu.client.transport import Transport
from gardu_agent.storage import file_tree
from gardu_agent.storage.disk_image import unmount_below
from gardu_agent.storage.workspace import Workspace
from tests.support import puppet
from tests.support.jobs import await_job, log_of
from tests.support.processes import eventually

SIZES_BYTES = 10, 10, 4000, 4000, 300_000, 1_500_000
_PATIENCE_SECONDS = 120


class Copy:
    """What a copy of one job's files may hold: at each path, nothing older than it has held."""

    def __init__(self, name, files, *, is_listed_at_once=True):
        self.name, self._is_listed_at_once = name, is_listed_at_once
        self.reset(files)

    def reset(self, files):
        self.files, self.seen = dict(files), dict(files)  # The job's own, and the copy's.
        self._versions = defaultdict(lambda: [(None, 0)])  # Each with its time. None is no file.
        self._versions.update({path: [(content, 0)] for path, content in files.items()})

    def follow(self, files):
        for path in files.keys() | self.files.keys():
            if files.get(path) != self.files.get(path):
                self._versions[path].append((files.get(path), time.monotonic()))
        self.files = dict(files)

    def check(self, held):
        """Return since when each path that differs has been behind."""
        behind = {}
        for path in {*held, *self._versions}:
            versions, content = self._versions[path], held.get(path)
            contents = [one for one, _ in versions]
            if content not in contents:
                # A new file is saved while it is open, so its beginning may be there.
                sizes = [_size(one) for one in contents if one]
                is_begun = content and None in contents and _size(content) < max(sizes, default=0)
                assert is_begun, f"{self.name}: {path} holds {content}, not one of {contents}"
                continue
            if newer := versions[len(contents) - contents[::-1].index(content) :]:
                behind[path] = newer[0][1]
            if content:  # Its absence proves nothing, as a save may be on its way.
                del versions[: contents.index(content)]
        if self._is_listed_at_once:
            self._check_renamed(held)
        self.seen = held
        return behind

    def _check_renamed(self, held):
        """A file that has been saved stays under some name, unless another has taken its place."""
        for path, content in self.seen.items():
            is_still_the_jobs = content in self.files.values() and not path.endswith(".log")
            if is_still_the_jobs and {one for one, _ in self._versions[path]} <= {content, None}:
                assert content in held.values(), f"{self.name}: {path} was lost in a rename"


def _size(content):
    return int(content.split()[0])


class Tree:
    """The part of a volume, or the outputs, that one job writes. A plain folder is its model."""

    def __init__(self, writer, place, folder):
        self.writer, self.place, self.top = writer, place, writer.name
        self.plain = puppet.Folder(folder)
        self.held = {}  # The last whole version of each file that is open and half written.
        self.stored = Copy(f"the stored {place} of {writer.name}", {})
        self.copies = [self.stored]
        if place == "volume":
            self.arrived = Copy(f"the other job's copy of {self.top}", {}, is_listed_at_once=False)
            self.copies.append(self.arrived)

    def do(self, verb, *arguments):
        self.writer.order(self.place, verb, *arguments)
        getattr(self.plain, verb)(*arguments)
        self.note()

    def note(self):
        files = self.plain.read(self.top)
        self.stored.follow(files | self.held)
        if self.place == "volume":
            self.arrived.follow(files | ({} if self.writer.is_on_mount else self.held))


class Writer:
    def __init__(self, model, name):
        self.name, self.is_on_mount, self._model = name, model.is_on_mount, model
        command = ["python", "-c", Path(puppet.__file__).read_text()]
        self.job = model.client.submit({"command": command, "volumes": ["data"], "grace_period": 0})
        self.volume, self.outputs = (
            Tree(self, place, model.folder / name / place) for place in ("volume", "outputs")
        )

    def await_attempt(self, number):
        def is_running():
            job = self._model.client.job(self.job.id)
            counted = [one for one in job.attempts if not self._lost_its_lock(one)]
            assert len(counted) <= number
            return len(counted) == number and job.state == "running" and job.attempts[-1]

        attempt = await_job(self._model.client, self.job, is_running, f"attempt {number}")
        self.number, [self.node] = number, attempt.nodes
        self._home = Workspace(self._model.stack.folder / self.node / "attempts" / attempt.id).home
        eventually((self._home / "ready").exists, "the job's start")

    def _lost_its_lock(self, attempt):
        """Unlike NFS, bindfs drops a process's fcntl locks whenever that starts another process.

        SQLite may then fail on the index while a job is prepared, and the job is started again.
        """
        why = attempt.reason.message if attempt.reason else ""
        is_of_index = "could not be prepared: the node's record of the files" in why
        return self._model.stack.mode == "fuse" and is_of_index

    def order(self, *words):
        (self._home / "next").write_text(json.dumps(words))
        (self._home / "next").rename(self._home / "order")
        deadline, answer = time.monotonic() + _PATIENCE_SECONDS, self._home / "answer"
        while not answer.exists():
            assert time.monotonic() < deadline, (words, log_of(self._model.client, self.job))
            time.sleep(0.005)
        [result] = json.loads(answer.read_text())
        answer.unlink()
        return result


class Model:
    """The stack is one of `two_nodes`."""

    def __init__(self, stack, folder, seed, sizes_bytes=SIZES_BYTES):
        self.stack, self.folder, self.is_on_mount = stack, folder, stack.mode != "apart"
        self.random, self._sizes_bytes = random.Random(seed), sizes_bytes
        self.client = stack.customer()
        self.client.volumes.create("data")
        self._http = Transport(stack.url, self.client.key, 60)
        self._number, self._snapshots = 0, {}
        self._whole_at = 0.0  # When the last process that was killed was started again.
        self.done, self.worst_seconds = Counter(), defaultdict(float)
        self.writers = [Writer(self, name) for name in ("first", "second")]
        self.trees = [tree for one in self.writers for tree in (one.volume, one.outputs)]
        for writer in self.writers:
            writer.await_attempt(1)

    def close(self):
        for writer in self.writers:
            self.client.cancel(writer.job.id)
        for tree in self.trees:
            tree.plain.close()
        self._http.close()

    def _next(self):
        self._number += 1
        return self._number

    def _write(self, tree, path, how):
        tree.do("write", path, self._next(), self.random.choice(self._sizes_bytes), how)

    def change(self, count, *, looks=True):
        for number in range(count):
            self._change_once(self.random.choice(self.trees))
            if looks and number % 3 == 0:
                self.look()

    def _change_once(self, tree):
        pick = self.random.choice
        files = sorted(p for p in tree.stored.files if p not in tree.held and p.endswith(".bin"))
        folders = {path.rpartition("/")[0] for path in files} - {tree.top}
        folders = sorted(f for f in folders if not any(p.startswith(f"{f}/") for p in tree.held))
        new_folder = f"{pick([tree.top, tree.top, *folders])}/{self._next()}"
        new = f"{pick([tree.top, new_folder, *folders])}/{self._next()}.bin"
        moves = ["write"] * 3 + ["log"] * 2
        moves += ["overwrite", "overwrite", "rename", "rename", "remove"] if files else []
        moves += ["rename a folder", "rename a folder", "remove a folder"] if folders else []
        move, file, folder = pick(moves), pick(files or [""]), pick(folders or [""])
        self.done[move] += 1
        if move in ("write", "overwrite"):
            self._write(tree, new if move == "write" else file, pick(["in place", "renamed"]))
        elif move == "log":
            tree.do("log", f"{tree.top}/open.log", self._next())
        elif move == "rename":
            tree.do("rename", file, pick([new, new, pick(files)]))
        elif move == "rename a folder":
            tree.do("rename", folder, f"{tree.top}/{self._next()}")
        else:
            tree.do("remove", file if move == "remove" else folder)

    def _stored(self, tree, snapshot=None):
        name, prefix = "data", ""
        if tree.place == "outputs":
            name, prefix = f"{tree.writer.job.id}.outputs", "0/output/"
        try:
            route = f"/v1/volumes/{name}/manifest"
            which = {"path": prefix + tree.top, "snapshot": snapshot}
            page = self._http.call(models.Manifest, "GET", route, params=which)
        except ApiError as error:
            if error.status != 404 or tree.place != "outputs":  # None has been saved yet.
                raise
            return {}
        assert page.next_cursor is None
        return {
            entry.path.removeprefix(prefix): puppet.content(entry.size_bytes, entry.chunks)
            for entry in page.entries
            if entry.kind == "file" and not puppet.is_passing(entry.path)
        }

    def look(self):
        """Check every copy. Return whether all of them are up to date."""
        for tree in self.trees:
            self._check(tree.stored, tree, f"saved in the {tree.place}", self._stored(tree))
        for writer, other in self.writers, self.writers[::-1]:
            tree = writer.volume
            self._check(
                tree.arrived, tree, "seen by the other job", other.order("volume", "read", tree.top)
            )
        return all(copy.seen == copy.files for tree in self.trees for copy in tree.copies)

    def _check(self, copy, tree, what, held):
        now = time.monotonic()
        for path, since in copy.check(held).items():
            kind = "an open log" if path.endswith(".log") else "a closed file"
            key = f"{kind if path in copy.files else 'a removal'}, {what}"
            if path not in tree.held:
                seconds = now - max(since, self._whole_at)
                self.worst_seconds[key] = max(self.worst_seconds[key], seconds)

    def settle(self):
        try:
            eventually(self.look, "the last change", _PATIENCE_SECONDS)
        except AssertionError as error:
            for copy in (copy for tree in self.trees for copy in tree.copies):
                error.add_note(f"{copy.name}: {copy.seen.items() ^ copy.files.items()}")
            raise

    def snapshot(self):
        """Unless it says otherwise, it has every closed file, however new."""
        made = self.client.volumes.snapshot("data", f"number-{self._next()}")
        self.done["late snapshot" if made.lacks_recent_writes else "snapshot"] += 1
        if made.lacks_recent_writes:
            return self.snapshot()
        for writer in self.writers:
            assert self._stored(writer.volume, made.name) == writer.volume.stored.files
            self._snapshots[made.name, writer.volume] = writer.volume.stored.files
        return None

    def hold_files_open(self):
        """Every tree gets a saved file that is being written anew."""
        # On a network file system, nothing tells a file that is open and quiet from a closed one.
        places = ["outputs"] if self.stack.mode == "fuse" else ["outputs", "volume"]
        trees = [tree for tree in self.trees if tree.place in places and not tree.held]
        for tree in trees:
            self._write(tree, f"{tree.top}/model.pt", "in place")
        self.settle()
        for tree in trees:
            path = f"{tree.top}/model.pt"
            tree.held[path] = tree.stored.files[path]
            self._write(tree, path, "held")

    def close_files(self, places=("volume", "outputs")):
        for tree in self.trees:
            while tree.held and tree.place in places:
                tree.do("finish", tree.held.popitem()[0])

    def kill_agent(self):
        """Its job goes on, and writes while the agent is away."""
        self.done["kill of an agent"] += 1
        agent = self.stack.services[self.random.choice(self.writers).node]
        agent.kill()
        self.change(8, looks=False)
        agent.start()
        self._whole_at = time.monotonic()

    def kill_server(self):
        self.done["kill of the server"] += 1
        server = self.stack.services["up"]
        server.kill()
        self.change(8, looks=False)
        server.start()
        server.until(self.stack.is_ready, "the server")
        self._whole_at = time.monotonic()

    def lose_node(self):
        """With its processes and its disk. A new node takes its name, and the job starts again."""
        self.done["loss of a node"] += 1
        writer = self.random.choice(self.writers)
        agent, disk = self.stack.services[writer.node], self.stack.folder / writer.node
        agent.kill(with_descendants=True)
        unmount_below(disk)
        for name in "attempts", "cache":
            file_tree.remove(disk / name)
        agent.start()
        writer.await_attempt(writer.number + 1)
        self._whole_at = time.monotonic()
        for tree in writer.volume, writer.outputs:
            tree.plain.close()
            tree.plain, tree.held = puppet.Folder(tree.plain.root), {}
            found = writer.order(tree.place, "read", tree.top)
            if self.is_on_mount and tree.place == "volume":  # It is a disk, and has lost nothing.
                assert found == tree.plain.read(tree.top)
                tree.note()
                continue
            tree.stored.check(found)
            assert found == self._stored(tree)
            self._download(tree, tree.plain.root)
            tree.stored.reset(tree.plain.read(tree.top))
            assert tree.stored.files == found
            if tree.place == "volume":
                tree.note()
        # Its own copy of the other job's files has begun again, from the store.
        self.look()

    def _download(self, tree, target, snapshot=None):
        file_tree.remove(target)
        if tree.place == "outputs":
            self.client.download(tree.writer.job.id, target)
        else:
            self.client.volumes.download("data", "/", target, snapshot=snapshot)

    def end(self):
        """The jobs are killed, with files open. Then all that is stored is read, byte by byte."""
        self.settle()
        for writer in self.writers:
            self.client.cancel(writer.job.id)
        for writer in self.writers:
            assert self.client.wait(writer.job.id).state == "cancelled"
        got = puppet.Folder(self.folder / "download")
        for tree in self.trees:
            expected = tree.plain.read(tree.top)
            if not (self.is_on_mount and tree.place == "volume"):
                for path, whole in tree.held.items():
                    beside = path.replace(".pt", f".partial-{tree.writer.job.id}.pt")
                    expected |= {path: whole, beside: expected[path]}
            self._download(tree, got.root)
            assert got.read(tree.top) == expected, (tree.top, tree.place)
        for (name, tree), files in self._snapshots.items():
            self._download(tree, got.root, name)
            assert got.read(tree.top) == files, name
