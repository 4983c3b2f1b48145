"""The tuning loop, and what it is made of.

Start reading at ``loop``, which asks for candidates, measures them and tells the results. ``run``
and ``replay`` are its two users. A ``task`` is one kernel, and owns its ``sketch_search`` (what to
try next), its ``leaderboard`` (what is best) and its ``tally`` (what has been tried). Before there
are tasks, ``graph_search`` and ``options`` settle the choices about the graph.
"""
