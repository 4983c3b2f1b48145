"""The tuning loop and its parts.

Start reading at ``loop``, which asks for candidates, measures them and reports the results. ``run``
and ``replay`` drive it. A ``task`` is one kernel, and owns its ``sketch_search`` (what to try
next), its ``leaderboard`` (what is best) and its ``tally`` (what has been tried). Before there are
tasks, ``graph_search`` and ``options`` decide how the model's graph is lowered to kernels.

Terms used throughout:

- A *sketch* is a schedule template, and a *point* gives each of its knobs a value.
- A *program* is a scheduled kernel, identified by its hash. Two points may give the same program.
- A *trial* builds, checks and times one candidate. A *sample* is one timing of it.
- A *race* times candidates alternately, so that drift in the machine's speed affects all alike. In
  the search, a new candidate (the *challenger*) races the best so far (its *rival*).
- The *finals* are longer races after the search, which pick each kernel's *winner*.
- A *timing mode* is warm (data in the caches), cold (weights evicted) or inside the model. Times
  from different modes cannot be compared.
- A kernel's *limit* is its roofline time: the least that arithmetic and memory bandwidth allow.
- A record is *ours* if tunebook made it for exactly this target. Any other is *foreign*.
"""
