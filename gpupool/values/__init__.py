"""How objects travel between processes.

Any argument or result is a payload (`payloads`), which may lie in shared memory (`segment`) and may be a pickle
(`pickling`, with `classes`, `hints`, `tensors` and `modules`).

The script's functions and globals take these steps. The caller decides what has changed, because equal objects can
pickle differently in another process. A worker only compares versions.

1. `wants` finds the globals that a function uses.
2. `definitions` pickles each global by itself, and keeps shared objects shared. It defines the words used here.
3. `originals` remembers what was sent last, and `marks` finds the changed entries, so that changes get new versions.
4. `script` puts the definitions in a prelude. `constants` reuses the last prelude if it is small and unchanged.
5. `gpupool.worker.namespace` unpickles the new versions and binds their names. It states the rule for users.
"""
