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

One thread, the *owner*, changes a map's state. All others put events on its queue, so there is no lock. An input
that is not in memory may block, and so is read by a second thread, the *feeder*. The caller of a blocking map always
reads the input itself, as the owner or as the feeder. So a blocking map of a list starts no thread.
"""
