"""The cache: shards, indexes and their readers. docs/cache.md describes the format."""

from .cache import Cache
from .filesystem import CacheCorruptionError
from .index import Entry
from .reader import CachedSplit
from .verification import VerificationResult, verify_cache
from .view_reader import CachedViews

__all__ = ["Cache", "CacheCorruptionError", "CachedSplit", "CachedViews", "Entry", "VerificationResult", "verify_cache"]
