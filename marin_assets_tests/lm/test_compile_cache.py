import jax
import pytest
from jax._src import compilation_cache

from marin_assets import storage
from marin_assets.lm.compile_cache import BucketCache, cache_compilations_in


def test_a_damaged_or_deleted_entry_is_a_miss_and_is_replaced(tmp_path):
    BucketCache(str(tmp_path)).put("step", b"code")
    cache = BucketCache(str(tmp_path))
    assert cache.get("step") == b"code"
    (tmp_path / "step").write_bytes((tmp_path / "step").read_bytes()[:-1])
    assert cache.get("step") is None
    cache.put("step", b"code")
    assert cache.get("step") == b"code"
    (tmp_path / "step").unlink()
    assert cache.get("step") is None


def test_an_outage_is_waited_out_once_and_fails_nothing(monkeypatch, capsys):
    def fail(path, *_, **__):
        requests.append(path)
        raise OSError("no answer")

    requests, cache = [], BucketCache("memory://bucket/jax")
    monkeypatch.setattr(storage, "request", fail)
    assert cache.get("step") is None
    cache.put("step", b"code")
    assert len(requests) == 1
    assert capsys.readouterr().err == "warning: going on without the compilation cache: no answer\n"


@pytest.mark.parametrize("has_own_folder", [True, False])
def test_jax_takes_our_cache_unless_the_user_has_named_one(tmp_path, monkeypatch, has_own_folder):
    monkeypatch.setattr(compilation_cache, "_cache", compilation_cache._cache)
    monkeypatch.setenv("JAX_PERSISTENT_CACHE_ENABLE_XLA_CACHES", "")  # So that this process's setting stays.
    if not has_own_folder:
        monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    cache_compilations_in(str(tmp_path), "cpu")
    assert isinstance(compilation_cache._get_cache(jax.devices()[0].client), BucketCache) != has_own_folder
