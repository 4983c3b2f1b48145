"""Generates text with a language model. Only the cache's worker imports TVM's compiler."""
