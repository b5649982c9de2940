"""`url` and `within`, through a rule."""

import pytest

from maf_audit import PolicyError, Rules, ToolCall
from maf_audit.policy.rules import RuleError


def value_of(expression, text):
    rules = Rules(
        f"default: deny\nrules: [{{id: a, tools: t, decision: transform, set: {{v: '{expression}'}}}}]"
    )
    return rules(ToolCall(tool="t", arguments={"x": text})).arguments["v"]


PARTS = "[url(arguments.x)].map(u, [u.getScheme(), u.getHostname(), u.getPort(), u.getEscapedPath()])[0]"


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("HTTPS://Example.COM", ["https", "example.com", "", ""]),
        ("https://example.com:8443/a b/ü%2Bc?q=1#x", ["https", "example.com", "8443", "/a%20b/%C3%BC%2Bc"]),
        ("https://example.com@evil.test/", ["https", "evil.test", "", "/"]),
        ("https://evil.test#@example.com", ["https", "evil.test", "", ""]),
        ("https://evil.test?.example.com/", ["https", "evil.test", "", ""]),
        ("http://[2001:DB8:0::1]:80/", ["http", "2001:db8::1", "80", "/"]),
        ("http://[::ffff:c000:201]/", ["http", "192.0.2.1", "", "/"]),
        ("http://192.0.2.1/..a", ["http", "192.0.2.1", "", "/..a"]),
        ("file:///etc/hosts", ["file", "", "", "/etc/hosts"]),
    ],
)
def test_the_parts_of_a_url(text, parts):
    assert value_of(PARTS, text) == parts


@pytest.mark.parametrize(
    "text",
    [
        *("https://example.com\\@evil.test", "https://a@b@example.com", "https://example.com\0.evil.test"),
        *("https://exam\tple.com", " https://example.com", "https://example.com\n", "https://example.com/ "),
        *(
            "https://ex%61mple.com",
            "https://exämple.com",
            "https://example\u3002com",
            "https://\u212aelvin.test",
        ),
        *(
            "https:example.com",
            "https:///example.com",
            "//example.com",
            "example.com",
            "",
            "https://example.com.",
        ),
        *("http://3221225985", "http://0xc0.1", "http://192.0.2.01", "http://[1]/"),
        *("https://example.com:080", "https://example.com:65536", "https://example.com:x"),
        *("https://example.com/a/../b", "https://example.com/a/%2E%2e/b", "https://example.com/%zz"),
    ],
)
def test_a_url_that_parsers_read_differently_fails(text):
    with pytest.raises(RuleError, match="a URL that is not valid, or that parsers read differently"):
        value_of(PARTS, text)


@pytest.mark.parametrize(
    ("path", "folder", "is_within"),
    [
        ("/srv/data", "/srv/data/", True),
        ("//srv/./data/a/../b", "/srv/data", True),
        ("/srv/data/..x", "/srv/data", True),
        ("/srv/database", "/srv/data", False),
        ("/srv/data/../../etc", "/srv/data", False),
        ("/srv", "/srv/data", False),
        ("/../etc", "/", True),
        ("docs/a", ".", True),
        ("docs/../src", "docs", False),
    ],
)
def test_within(path, folder, is_within):
    assert value_of(f'arguments.x.within("{folder}")', path) is is_within


@pytest.mark.parametrize(
    ("path", "folder"),
    [
        ("etc", "/etc"),
        ("/a", "."),
        ("../a", "."),
        ("~/a", "."),
        ("C:/a", "."),
        ("/a/..\\b", "/a"),
        ("/a/\0", "/a"),
    ],
)
def test_a_path_that_could_be_anywhere_fails(path, folder):
    with pytest.raises(RuleError, match="a path whose place cannot be told"):
        value_of(f'arguments.x.within("{folder}")', path)


def test_a_folder_that_would_always_fail_is_refused_at_load():
    with pytest.raises(PolicyError, match="is not a valid folder"):
        value_of('arguments.x.within("C:/data")', "")
