"""A matmul, a softmax and a matmul as one kernel."""
