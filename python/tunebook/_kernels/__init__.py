"""The kinds of kernel for CPUs, which ``kinds`` lists, and what they share."""
