"""docs/reference/approvals.md lists what the code has, no more and no less."""

import inspect

from maf_audit import Governance
from maf_audit.review.tell import notices
from maf_audit.state.approvals.listing import ApprovalRequest
from maf_audit.state.approvals.refusals import REFUSALS
from tests.manual.test_reference import names, table

PAGE = "reference/approvals.md"


def test_the_refusals():
    assert names(table(PAGE, "Reason")) == set(REFUSALS)


def test_the_filters_of_a_list():
    parameters = set(inspect.signature(Governance.requests).parameters) - {"self"}

    assert names(table(PAGE, "Argument of `requests`")) == parameters


def test_the_fields_and_methods_of_a_request():
    listed = {name.partition("(")[0] for name in names(table(PAGE, "On a request"))}

    assert listed == {name for name in dir(ApprovalRequest) if not name.startswith("_")}


def test_the_types_of_notice():
    assert names(table(PAGE, "`type`")) == set(notices._TITLES)
