from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

seeded = settings(
    derandomize=True, database=None, deadline=None, max_examples=200, suppress_health_check=list(HealthCheck)
)

any_text = st.text(st.characters() | st.characters(categories=["Cs"]), max_size=8)

# Few words, and those of the digest's own tags, so that near misses are common.
_words = st.sampled_from(["$type", "value", "int", "map", "text", "float", "nan", "0x20000000000000", ""])
_edges = st.sampled_from([2**53 - 1, 2**53, 2**53 + 1, -(2**53), 10**400, float(2**53), 1e21, 10**21])

json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | _edges | _words | any_text,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_words | any_text, inner, max_size=3),
    max_leaves=8,
)
"""Whatever `json.loads` can return, which includes NaN, infinity, huge integers and lone surrogates."""
