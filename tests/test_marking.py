"""No test can end up in the wrong half of the suite."""

import pytest

from tests.support import programs, servers


def by_class():
    return servers.Collector()


def by_helper():
    return [programs.go() for _ in range(1)]


@pytest.fixture
def through_a_class():
    return by_class


@pytest.fixture
def through_a_helper():
    return by_helper


@pytest.mark.parametrize("name", ["postgres", "s3", "through_a_class", "through_a_helper"])
def test_a_parameter_that_names_a_fixture_with_a_program_marks_the_test(request, name):
    assert request.node.get_closest_marker("server")
    assert request.node.get_closest_marker("slow")


@pytest.mark.parametrize("name", ["sqlite", "isolated"])
def test_another_parameter_does_not(request, name):
    assert not request.node.get_closest_marker("server")


@pytest.mark.parametrize("reach", [by_class, by_helper, servers.Postgres])
def test_an_unmarked_test_is_refused_its_program(reach):
    with pytest.raises(pytest.fail.Exception, match=r"add @pytest\.mark\.server"):
        reach()
