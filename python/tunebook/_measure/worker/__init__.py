"""The code that runs in a worker process, where it may crash or hang without harm."""
