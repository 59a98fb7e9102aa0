"""The digests that a job's folder stores."""

import dataclasses
import functools

import pytest

import gpupool
from gpupool.digests import digest, portable_digest

IDENTITY = (  # a model, as bytes that no later onnx can change
    "08093a400a120a017812017922084964656e746974793a0012086964656e746974795a0f0a0178120a0a08080112040a0208"
    "01620f0a0179120a0a08080112040a02080142040a001012420e0a0a61692e6f6e6e782e6d6c1003"
)

REWRITTEN = """
    import functools, gpupool
    from gpupool.batching import options

    def batched(max_batch=32, max_wait=0.0, length=None):
        def decorate(function):
            wrapper = functools.wraps(function)(eval("lambda self, item: None", vars(options)))
            wrapper.batched = options.BatchedMethod(function, max_batch, max_wait, length)
            return wrapper
        return batched()(max_batch) if callable(max_batch) else decorate

    def fingerprint():
        from gpupool.digests import digest
        class Model:
            @gpupool.batched(max_batch=2)
            def run(self, items): return items
        return digest([Model, gpupool.current_worker])

    before = fingerprint()
    gpupool.batched = batched
    gpupool.current_worker.__module__ = "gpupool"
    print(fingerprint() == before)
    """


def test_a_digest_does_not_depend_on_how_gpupool_is_written(scripts):
    assert scripts.run(REWRITTEN) == ["True"]


def test_a_new_option_counts_only_where_it_is_used():
    later = dataclasses.make_dataclass("Batching", [("new", int, 0)], bases=(gpupool.Batching,), frozen=True)
    later.__module__, before = "gpupool", digest(gpupool.Batching(4))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gpupool, "Batching", later)
        assert digest(later(4)) == before != digest(later(4, new=1))


@pytest.mark.parametrize("digest_of", [digest, portable_digest])
def test_a_function_made_by_singledispatch_counts_by_its_implementations(digest_of):
    def make(factor):
        scale = functools.singledispatch(lambda x: x)
        scale.register(int, lambda x: x * factor)
        return scale

    used = make(2)
    assert used(1) == 2  # which fills its cache
    assert digest_of(used) == digest_of(make(2)) != digest_of(make(3))


@pytest.mark.parametrize("lookup", [dict.get, dict.__getitem__])
def test_items_that_answer_to_any_attribute_count_by_their_contents(lookup):
    record = type("Record", (dict,), {"__getattr__": lookup})
    assert digest(record(a=1)) == digest(record(a=1)) != digest(record(a=2))


def test_handles_of_the_servers_pool_keep_the_digests_of_version_0_1_0(scripts):
    source = """
        import collections, gpupool
        from gpupool.digests import digest
        counter = gpupool.preload(collections.Counter, "ab")
        session = gpupool.InferenceSession(bytes.fromhex(%r))
        print(digest([counter, session, session.run, gpupool.options(counter.get, timeout=1)]))
        """
    assert scripts.run(source % IDENTITY) == ["4dc6e5bbde0a1a62eb06e986644e59f9"]
