"""Every leaf of every tree up to 100 leaves, against the recursive definitions of RFC 6962."""

from functools import cache
from hashlib import sha256

import pytest

from maf_audit.tlog import merkle

LEAVES = [sha256(b"\x00leaf %d" % number).digest() for number in range(100)]
SIZES = range(1, len(LEAVES) + 1)
OTHER = sha256(b"other").digest()


def split(start, end):
    """Past the largest power of two that is smaller than the range."""
    width = 1
    while width * 2 < end - start:
        width *= 2
    return start + width


@cache
def mth(start, end):
    """Section 2.1."""
    if end - start < 2:
        return LEAVES[start] if end > start else sha256().digest()
    middle = split(start, end)
    return sha256(b"\x01" + mth(start, middle) + mth(middle, end)).digest()


def path(index, start, end):
    """Section 2.1.1."""
    if end - start == 1:
        return []
    middle = split(start, end)
    if index < middle:
        return [*path(index, start, middle), mth(middle, end)]
    return [*path(index, middle, end), mth(start, middle)]


def subtrees(level, index):
    return mth(index << level, (index + 1) << level)


def every_leaf(sizes=SIZES):
    return ((index, size) for size in sizes for index in range(size))


def test_a_leaf_cannot_pass_for_a_node():
    assert merkle.leaf_hash(b"leaf 0") == LEAVES[0]
    assert merkle.leaf_hash(LEAVES[0] + LEAVES[1]) != merkle.node_hash(LEAVES[0], LEAVES[1])


def test_a_frontier_that_is_stored_and_loaded_has_the_root_of_every_size():
    tree = merkle.Frontier()
    assert tree.root() == mth(0, 0)
    for size, leaf in enumerate(LEAVES, 1):
        tree = merkle.Frontier(tree.size, tree.hashes)
        completed = tree.append(leaf)
        assert completed == [mth(size - 2**level, size) for level in range(1, 8) if size % 2**level == 0]
        assert tree.root() == merkle.range_hash(subtrees, 0, size) == mth(0, size)


def test_every_leaf_has_the_path_of_the_rfc_and_it_holds():
    for index, size in every_leaf():
        proof = merkle.prove_inclusion(subtrees, index, size)
        assert proof == path(index, 0, size)
        assert merkle.check_inclusion(LEAVES[index], index, size, proof, mth(0, size))


def test_a_path_holds_for_no_other_leaf_place_or_root():
    for index, size in every_leaf(range(1, 34)):
        leaf, proof, root = LEAVES[index], path(index, 0, size), mth(0, size)
        assert not merkle.check_inclusion(OTHER, index, size, proof, root)
        assert not merkle.check_inclusion(leaf, index, size, proof, OTHER)
        places = range(-size, 2 * size + 1)
        assert [at for at in places if merkle.check_inclusion(leaf, at, size, proof, root)] == [index]


def test_a_path_with_a_hash_changed_dropped_or_added_fails():
    for index, size in every_leaf(range(1, 34)):
        proof = path(index, 0, size)
        wrong = [[*proof, OTHER], [OTHER, *proof]]
        for at in range(len(proof)):
            wrong += [*proof[:at], OTHER, *proof[at + 1 :]], proof[:at] + proof[at + 1 :]
        for each in wrong:
            assert not merkle.check_inclusion(LEAVES[index], index, size, each, mth(0, size))


def test_a_tree_extends_its_prefixes_and_nothing_else():
    for size in [0, *SIZES]:
        for old in range(size + 1):
            assert merkle.extends(subtrees, old, mth(0, old), size, mth(0, size))
            assert not merkle.extends(subtrees, old, OTHER, size, mth(0, size))
            if old < size:
                assert not merkle.extends(subtrees, size, mth(0, size), old, mth(0, old))


@pytest.mark.parametrize("served", ["the old hashes", "the new hashes"])
def test_a_store_cannot_pass_a_rewrite_off_as_an_extension(served):
    for changed, size in every_leaf(range(1, 20)):
        leaves = [*LEAVES[:changed], OTHER, *LEAVES[changed + 1 : size]]

        def rewritten(level, index, leaves=leaves):
            return merkle.root_of(leaves[index << level : (index + 1) << level])

        store = subtrees if served == "the old hashes" else rewritten
        for old in range(changed + 1, size + 1):
            assert not merkle.extends(store, old, mth(0, old), size, merkle.root_of(leaves))


def test_a_path_in_a_huge_tree_takes_few_reads():
    reads = []
    merkle.prove_inclusion(lambda level, index: reads.append(level) or OTHER, 12345, 2**40 - 1)
    assert len(reads) < 80


def frontier_of(leaves):
    frontier = merkle.Frontier()
    for leaf in leaves:
        frontier.append(leaf)
    return frontier


def test_an_edge_extends_the_edges_of_its_prefixes_and_no_other():
    edges = [frontier_of(LEAVES[:size]) for size in range(41)]
    for new in edges:
        assert [new.extends(old, subtrees) for old in edges] == [old.size <= new.size for old in edges]
    for changed, size in every_leaf(range(1, 20)):
        forked = frontier_of([*LEAVES[:changed], OTHER, *LEAVES[changed + 1 : size]])
        assert not any(new.extends(forked, subtrees) for new in edges)
