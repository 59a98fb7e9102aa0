"""Batch jobs: a model runs over a data set, its rows go to a folder of Parquet files, and any stop can be resumed.

The way of one item, such as a line of a text file:

1. `run.py` checks the options and records them in a *plan* (`plan.py`). `job.py` makes sure that the output folder
   holds this job or none.
2. `inputs.py` opens the input as a *dataset*. `file_finder.py` finds its files, and `names.py` says what their names
   mean. `file_readers.py` reads the bytes that `input_files.py` gives, and yields *bundles* of numbered items
   (`items.py`).
3. `resuming.py` leaves out the items that the folder has already. It knows an item by its *stamp*, a digest of its
   contents (`gpupool.digests`).
4. The *driver* (`driver.py`) gathers the other items into *blocks* of about two seconds' work. An *engine*
   (`engines.py`) sends each block to a CPU worker, on this machine or through Ray.
5. There, `steps.py` fetches and decodes the item, pre-processes it, has the model run it and post-processes the
   outputs. `arrow.py` turns the rows into Arrow columns. They return as a *row set*, with a *ledger* of its items.
6. The driver hands the row set to `parts.py`, which saves it in a *part*: one Parquet file, which `claims.py` writes
   whole or not at all. From then on the item is done. `progress.py` counts it.

Steps 1 to 4 and 6 run in the caller's process. So that this process never limits a job, it does next to nothing for
each single item.

`locations.py` leads to a disk or a store, and `folder.py` knows the output folder there. `identity.py` says what makes
two runs the same job, and `item_files.py` follows the files whose paths items hold. `run.py`, `progress.py` and
`errors.py` work without pyarrow.

FORMAT.md describes the output folder. A folder keeps the *format* that it was made in, and its input is read by the
rules of the release that had that format. `format_1.py` does so for gpupool 0.1.0's folders.
"""
