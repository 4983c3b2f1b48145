"""The cache of compiled libraries. Finding a library in it does not import TVM's compiler."""
