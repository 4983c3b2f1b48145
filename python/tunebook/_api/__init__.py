"""The entry points that need TVM, one to a file, each with its result type."""
