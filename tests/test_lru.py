"""The LRU cache that the store and the heap share."""

import weakref

from batchloom.lru import LRUCache


class Opened:
    pass


def test_the_least_recently_used_makes_way():
    cache = LRUCache(2)
    cache.setdefault("a", 1)
    cache.setdefault("b", 2)
    assert cache.get_many(["a"]) == [1]
    cache.setdefault("c", 3)
    assert cache.get_many(["a", "b", "c"]) == [1, None, 3]


def test_sizes_count_against_the_capacity_until_their_values_leave():
    cache = LRUCache(5, size_of=len)
    cache.setdefault("a", "xxx")
    cache.setdefault("b", "xx")
    assert cache.pop("a") == "xxx"
    cache.setdefault("c", "xxx")
    assert cache.get_many(["b", "c"]) == ["xx", "xxx"]
    assert cache.setdefault("large", "x" * 6) == "x" * 6
    assert cache.pop_all() == []


def test_a_value_is_created_once_and_let_go_when_evicted():
    cache = LRUCache(1)
    first = weakref.ref(cache.get_or_create("a", Opened))
    assert cache.get_or_create("a", Opened) is first()
    cache.get_or_create("b", Opened)
    assert first() is None
