"""The names that `Pool`'s methods use. They are slow to import, so a pool imports them while its processes start."""

# Every name here is imported for `Pool` to use.
# ruff: noqa: F401
# mypy: implicit-reexport

from gpupool.client.calls.call import Call
from gpupool.client.calls.encoding import Work
from gpupool.client.calls.futures import CallFuture
from gpupool.client.calls.results import ApplyResult
from gpupool.client.connection.imports import tell_of_imports
from gpupool.client.handles.handle import Handle, make_handle
from gpupool.client.handles.references import load_own
from gpupool.client.handles.session import likeness_of, load_session, session_recipe
from gpupool.client.maps.chunks import chunked_map
from gpupool.client.maps.readers import IMapIterator, MapResult, gather
from gpupool.client.monitoring import Readiness, checked_name, function_name, pool_stats
from gpupool.values.recipes import Recipe
from gpupool.values.script import Copies
