"""A log under test, with the hands of its writer, its auditor and whoever can edit its database."""

import base64
import json
import re
from contextlib import closing, contextmanager
from datetime import datetime

import pytest
from google.protobuf.json_format import MessageToDict
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from maf_audit import AuditLog
from maf_audit.evidence.record import decode
from maf_audit.export.formats import export_line
from maf_audit.log import signing
from maf_audit.log.change import Change, PutRow
from maf_audit.log.drivers import open_database
from maf_audit.log.schema import Table
from maf_audit.log.transaction import encoded, transaction
from maf_audit.review.sources import open_source
from maf_audit.state.limits import amount_of
from tests.export.receiver import Receiver
from tests.support.cli import maf_audit
from tests.support.stores import new_schema

_BASE64_ID = re.compile(r'(?<=Id": ")[^"]+')  # OTLP's JSON has them in hex
TABLES = [
    f"maf_audit_{name}"
    for name in ("head", "records", "ids", "subtrees", "checkpoints", "approvals", "requests")
]


class Log:
    def __init__(self, location, folder):
        self.location, self.folder = str(location), folder
        AuditLog(location).close()
        database = open_database(location, "read", 10)
        self.key_file = database.default_key_file.absolute()

    @contextmanager
    def transaction(self):
        with signing.open_existing(self.location) as store, transaction(store) as txn:
            yield txn

    def add(self, records, sign=True):
        with self.transaction() as txn:
            for record in records:
                txn.append(record)
                if record.event == "tool.started":
                    moment = datetime.fromisoformat(record.time)
                    txn.apply(
                        encoded(
                            Change((), [amount_of(each, moment, record.id) for each in record.data.limits])
                        )
                    )
                if policy := record.data.policy:
                    row = PutRow(Table.POLICIES, policy.version, "loaded", record.id.encode())
                    txn.apply(encoded(Change((), [row])))
            if sign:
                signing.add_checkpoint(txn, signing.load_signer(txn.store, None))
        return records

    def sql(self, statement, *parameters):
        with signing.open_existing(self.location) as store:
            return store.database.execute(statement, parameters)

    def bodies(self):
        return [body for (body,) in self.sql("SELECT body FROM maf_audit_records ORDER BY idx")]

    def records(self):
        return [body and decode(body) for body in self.bodies()]

    def rewrite(self, records, sign=True):
        """Replace the history, leaving every hash and column in agreement. To sign takes the secret key."""
        for table in ("records", "ids", "subtrees", *["checkpoints"] * sign):
            self.sql(f"DELETE FROM maf_audit_{table}")
        self.sql("UPDATE maf_audit_head SET size = 0, frontier = ?", b"")
        self.add(records, sign)

    def backup(self):
        return {table: self.sql(f"SELECT * FROM {table}") for table in TABLES}

    def restore(self, backup):
        with self.transaction() as txn:
            for table, rows in backup.items():
                txn.store.database.execute(f"DELETE FROM {table}")
                for row in rows:
                    txn.store.database.execute(
                        f"INSERT INTO {table} VALUES ({', '.join('?' * len(row))})", row
                    )

    def run(self, *arguments):
        return maf_audit(*arguments, "--log", self.location)

    def save(self, name, *arguments):
        """Keep what a command prints, in a file."""
        output = self.run(*arguments)
        assert output.code == 0, output.err
        (self.folder / name).write_text(output.out, encoding="utf-8")
        return self.folder / name

    def pin(self, name="pinned"):
        """The options of an auditor who takes the key and a checkpoint now."""
        checkpoint, key = self.save(f"{name}.checkpoint", "checkpoint"), self.save(f"{name}.pub", "key")
        return ["--checkpoint", checkpoint, "--key", key]

    def export(self):
        with open_source(self.location) as source, closing((self.folder / "export.jsonl").open("wb")) as file:
            file.writelines(map(export_line, source.entries()))
        return self.folder / "export.jsonl"

    def ship(self):
        """Run `ship`, and add what it sends to a sink, as the Collector would."""
        cursor = self.folder / "ship.cursor"
        if cursor.exists():  # it is the same sink at a new address
            cursor.write_text(re.sub(r',"destination":"\w*"', "", cursor.read_text()))
        with Receiver() as receiver:
            output = self.run("ship", "--endpoint", receiver.url, "--cursor", cursor)
        assert output.code == 0, output.err
        with (self.folder / "sink.jsonl").open("a") as sink:
            for request in receiver.requests:
                if request.path.endswith("traces"):
                    line = json.dumps(MessageToDict(ExportTraceServiceRequest.FromString(request.body)))
                    print(_BASE64_ID.sub(lambda id_: base64.b64decode(id_[0]).hex(), line), file=sink)
        return self.folder / "sink.jsonl"

    def copy_as(self, form):
        """The log as a database, an export, a sink, or the proof of `call_0`."""
        if form == "proof":
            return self.save("proof.json", "prove", "call_0")
        return {"database": lambda: self.location, "export": self.export, "sink": self.ship}[form]()

    def verify(self, *options):
        return verified(self.location, *options)


class Result(dict):
    __getattr__ = dict.__getitem__

    @property
    def found(self):
        """Each finding's check and place."""
        return [(finding["check"], finding["index"]) for finding in self.findings]

    @property
    def messages(self):
        return "\n".join(finding["message"] for finding in self.findings)


def verified(location, *options):
    output = maf_audit("verify", "--json", "--log", location, *options)
    assert output.code in (0, 1), output.err
    result = Result(json.loads(output.out))
    assert output.code == (result.verdict == "failed")
    return result


@pytest.fixture
def sqlite_log(isolated):
    return Log(isolated / "audit.db", isolated)


@pytest.fixture(params=["sqlite", "postgres"])
def log(request, isolated):
    """An empty log in each store."""
    if request.param == "sqlite":
        return Log(isolated / "audit.db", isolated)
    return Log(new_schema(request.getfixturevalue("postgres")), isolated)
