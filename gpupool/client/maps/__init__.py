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

One thread, the *owner*, changes a map's state. All others put events on its queue, so there is no lock. An input
that is not in memory may block, and so is read by a second thread, the *feeder*. The caller of a blocking map always
reads the input itself, and is the owner too for as long as that holds no item back. So most start no thread.
"""
