"""Everything TVM: models to kernels, schedule spaces, dispatch and compiling."""
