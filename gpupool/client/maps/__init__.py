"""Maps: `Pool.map` and its kin, `gpupool.imap`, and `Session.map`.

```text
input ──► inputs.py ──entries──► chunks.py or batches.py ──parcels──► the pool
               ▲                                                         │
             limits ◄──────────── owner.py, flow.py ◄─────outcomes───────┘
                                     │       ▲
                                 arrivals  taken
                                     ▼       │
                                     readers.py
```

An *entry* is an item that has been read and encoded. A *parcel* is the entries of one call: a chunk or a batch. An
*arrival* is consecutive outcomes that a reader may take.

One thread, the *owner*, changes a map's state. All other threads put events on the owner's queue, so there is no lock.
An input that is not in memory may block, and so is read by a second thread, the *feeder*.

In a blocking map, the calling thread always reads the input. It is also the owner, until an item that has been read
would have to wait while the input blocks. So most blocking maps start no thread.

Work is done here rather than in the coordinator or the worker where it can be, as a pool may have many callers.
"""
