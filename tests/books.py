from collections import Counter


def assert_balanced(pool, holdings):
    """Each page is held, idle or free, given the pages of every sequence."""
    assert pool._holders == Counter(page for pages in holdings for page in pages)
    assert sorted([*pool._holders, *pool._free, *pool._idle]) == list(range(pool.touched))
    assert pool._page_of == {digest: page for page, digest in pool._digest_of.items()}
    assert pool._idle.keys() <= pool._digest_of.keys()
