"""The backend for ``torch.compile``. Only PyTorch imports this package, through its entry point."""
