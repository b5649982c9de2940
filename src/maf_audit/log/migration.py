"""Bringing a store to the current format. Every writer does so first; readers open each format as it is."""

from maf_audit.log import request_index, schema
from maf_audit.log.database import Database
from maf_audit.log.schema import Table


def migrate(database: Database, old_format: int, size: int) -> None:
    """Within a transaction, on a store of `size` records. An older worker refuses it from then on."""
    if old_format < 2:
        _to_format_2(database, size)
    database.create(schema.SINCE_3)
    request_index.build(database)
    database.execute(
        f"INSERT INTO {Table.FORMER_TOTALS} SELECT key, MAX(taken) FROM {Table.TOTALS} GROUP BY key"
    )
    database.execute("UPDATE maf_audit_head SET format = ?", (schema.FORMAT,))


def _to_format_2(database: Database, size: int) -> None:
    policies = database.execute("SELECT version, record_id FROM maf_audit_policies")
    database.create([*schema.ONLY_IN_1, *schema.SINCE_2])
    for version, record_id in policies:
        database.defer(f"INSERT INTO {Table.POLICIES} VALUES (?, 'loaded', ?)", (version, record_id.encode()))
    for block in range(size // schema.BLOCK):
        database.execute(schema.index_block(block))
