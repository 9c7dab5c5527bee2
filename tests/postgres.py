"""A private PostgreSQL server for tests, so that they can restart it and never touch anybody's data.

`python tests/postgres.py VARIABLE COMMAND...` runs a command with the address of such a server in that variable.
"""

import atexit
import os
import random
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from contextlib import ExitStack, contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path

# PostgreSQL and PgBouncer refuse to run as root.
_IS_ROOT = os.name == "posix" and os.geteuid() == 0
UNPRIVILEGED = {"user": "postgres", "group": "postgres", "extra_groups": []} if _IS_ROOT else {}


def program(name):
    """Debian keeps the servers off the PATH."""
    folders = [*sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True), "/usr/sbin"]
    return shutil.which(name, path=os.pathsep.join([os.environ["PATH"], *map(str, folders)]))


def free_port():
    """One that stays free while its server starts or restarts.

    It is below those that the system hands out, and a UDP socket of that number keeps other test processes off it.
    """
    for port in random.SystemRandom().sample(range(20_000, 32_000), 100):
        with suppress(OSError), ExitStack() as attempt:
            attempt.enter_context(socket.socket(type=socket.SOCK_DGRAM)).bind(("127.0.0.1", port))
            socket.create_server(("127.0.0.1", port)).close()
            atexit.register(attempt.pop_all().close)
            return port
    raise OSError("No port from 20000 to 32000 is free.")


def server_folder():
    """A new folder that a server may write to. pytest's own are closed to other users."""
    folder = Path(tempfile.mkdtemp(prefix="ratoon-postgres-"))
    if UNPRIVILEGED:
        shutil.chown(folder, "postgres", "postgres")
    return folder


def what_is_missing():
    if not (find_spec("psycopg") and find_spec("procrastinate")):
        return "The extra ratoon[postgres] is not installed."
    return None if program("initdb") else "PostgreSQL is not installed: there is no initdb."


class Postgres:
    """It runs inside a `with` block. The user `postgres` needs no password; every other user does."""

    def __init__(self, replica_of=None):
        self._primary, self._cleaner, self._quick_url = replica_of, None, None
        self._until_stop = ExitStack()

    def __enter__(self):
        self.folder, self.port = server_folder(), free_port()
        self._data = self.folder / "data"
        if self._primary:
            self._call("pg_basebackup", "--no-sync", "--checkpoint=fast", "--dbname", self._primary.url())
            (self._data / "standby.signal").touch()
        else:
            self._call("initdb", "--no-sync", "--username=postgres", "--auth=trust", "--encoding=UTF8", "--locale=C")
        (self._data / "pg_hba.conf").write_text(
            "host all postgres 127.0.0.1/32 trust\nhost all all 127.0.0.1/32 scram-sha-256\n"
            "host replication postgres 127.0.0.1/32 trust\n"
        )
        # No test cuts the power, and what the server has written outlives it without fsync.
        (self._data / "postgresql.auto.conf").write_text(
            f"port = {self.port}\nlisten_addresses = '127.0.0.1'\nunix_socket_directories = ''\n"
            "fsync = off\nmax_connections = 300\nshared_buffers = 16MB\nautovacuum = off\n"
            + (f"primary_conninfo = '{self._primary.url()}'\n" if self._primary else "")
        )
        self.start()
        return self

    def __exit__(self, *_):
        if (self._data / "postmaster.pid").exists():
            self.stop("immediate")
        shutil.rmtree(self.folder)

    def start(self):
        self._call("pg_ctl", "start", "--wait", "--log", self.folder / "log")

    def stop(self, mode="fast"):
        """The mode "immediate" is a crash: the next start recovers from the write-ahead log."""
        self._until_stop.close()
        self._cleaner = self._quick_url = None
        self._call("pg_ctl", "stop", "--wait", "--mode", mode)

    def restart(self, mode="fast"):
        self.stop(mode)
        self.start()

    def fall_behind(self):
        """A replica takes all that its primary has committed so far, and nothing after that."""
        ((position,),) = sql(self._primary.url(), "SELECT pg_current_wal_flush_lsn()::text")
        self._wait_until("SELECT pg_last_wal_replay_lsn() >= %s::pg_lsn", position)
        sql(self.url(), "ALTER SYSTEM SET primary_conninfo = ''")
        sql(self.url(), "SELECT pg_reload_conf()")
        self._wait_until("SELECT count(*) = 0 FROM pg_stat_wal_receiver")

    def promote(self):
        self._call("pg_ctl", "promote", "--wait")

    def url(self, database="postgres"):
        return f"postgresql://postgres@127.0.0.1:{self.port}/{database}"

    def quick_url(self):
        """Like `url`, but a connection gets a session that was used before and then reset.

        To start a session costs the server several times as much as all the statements of a usual test.
        """
        if not self._quick_url and program("pgbouncer"):
            pooler = pgbouncer(self, "postgres", pool_mode="session", default_pool_size=100, max_client_conn=300)
            self._quick_url = self._until_stop.enter_context(pooler)
        return self._quick_url or self.url()

    def new_database(self):
        """The name of a new database with nothing in it. `url` gives its address."""
        name = f"test_{uuid.uuid4().hex}"
        sql(self.url(), f"CREATE DATABASE {name}")
        return name

    def empty_store(self):
        """Much quicker than a new database. Keys are not reused, so a straggler of another test finds no thread."""
        import psycopg

        if not self._cleaner:  # A replica's session fires no trigger and checks no foreign key.
            self._cleaner = psycopg.connect(self.url(), autocommit=True, options="-c session_replication_role=replica")
            self._until_stop.callback(self._cleaner.close)
        tables = self._cleaner.execute(
            "SELECT tablename FROM pg_tables WHERE schemaname = 'ratoon' AND tablename <> 'format'"
        )
        self._cleaner.execute("".join(f"DELETE FROM ratoon.{table};" for (table,) in tables), prepare=False)

    def _wait_until(self, question, *arguments):
        deadline = time.monotonic() + 30
        while sql(self.url(), question, *arguments) != [(True,)]:
            assert time.monotonic() < deadline, question
            time.sleep(0.01)

    def _call(self, name, *arguments):
        command = [program(name), "--pgdata", self._data, *arguments]
        subprocess.run(command, cwd=self.folder, check=True, stdout=subprocess.DEVNULL, **UNPRIVILEGED)


@contextmanager
def pgbouncer(server, database, **settings):
    """Gives the address of that database behind a new PgBouncer."""
    folder, port = server_folder(), free_port()
    settings |= {"listen_addr": "127.0.0.1", "listen_port": port, "unix_socket_dir": "", "auth_type": "any"}
    (folder / "pool.ini").write_text(
        f"[databases]\n{database} = host=127.0.0.1 port={server.port} user=postgres\n[pgbouncer]\n"
        + "".join(f"{name} = {value}\n" for name, value in settings.items())
    )
    with subprocess.Popen([program("pgbouncer"), "--quiet", "pool.ini"], cwd=folder, **UNPRIVILEGED) as pooler:
        try:
            while pooler.poll() is None:
                with suppress(ConnectionRefusedError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.01)
            yield f"postgresql://postgres@127.0.0.1:{port}/{database}"
        finally:
            pooler.kill()
            shutil.rmtree(folder)


def sql(url, statement, *arguments):
    """Runs one statement on a connection of its own, and returns its rows."""
    import psycopg

    with psycopg.connect(url, autocommit=True) as connection:
        cursor = connection.execute(statement, arguments or None)
        return cursor.fetchall() if cursor.description else []


if __name__ == "__main__":
    with Postgres() as server:
        sys.exit(subprocess.call(sys.argv[2:], env=os.environ | {sys.argv[1]: server.url()}))
