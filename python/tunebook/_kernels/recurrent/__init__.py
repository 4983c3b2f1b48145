"""Recurrent layers, as one kernel that loops over the steps."""
