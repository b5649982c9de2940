"""What the runs of one `Governance` share."""

from dataclasses import dataclass, field

from maf_audit.evidence.errors import AuditError
from maf_audit.gate.offers import Offers
from maf_audit.gate.outage import Outage
from maf_audit.gate.settings import Settings
from maf_audit.log.journal import Journal
from maf_audit.policy.judge import Judge
from maf_audit.state.expiry import Expiry
from maf_audit.state.halts import LastSeen
from maf_audit.state.logs import ThreadLog, WorkerLog
from maf_audit.state.memory_rows import Copies
from maf_audit.state.watch import Watch
from maf_audit.telemetry.live import Telemetry


@dataclass(slots=True)
class Services:
    settings: Settings
    journal: Journal
    judge: Judge
    telemetry: Telemetry
    failure: type[AuditError] = AuditError
    """The kind of error that the framework passes on to the caller."""
    shadow: Judge | None = None
    outage: Outage | None = None
    """Set if runs go on while the log is down."""
    halts: LastSeen = field(default_factory=LastSeen)
    offers: Offers = field(default_factory=Offers)
    copies: Copies = field(init=False)
    """Of what conversations remember."""
    expiry: Expiry = field(init=False)
    watch: Watch = field(init=False)
    log: WorkerLog = field(init=False)
    """For changes outside any run."""

    def __post_init__(self) -> None:
        self.copies = Copies(self.journal.keys)
        self.expiry = Expiry(self.journal, self.telemetry)
        self.watch = Watch(ThreadLog(self.journal, self.telemetry))
        self.log = WorkerLog(self.journal, self.telemetry)

    @property
    def has_flags(self) -> bool:
        return bool(self.judge.flags or (self.shadow and self.shadow.flags))
