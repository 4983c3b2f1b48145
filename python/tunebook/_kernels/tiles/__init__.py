"""Register tiles from TVM's own schedule steps, which stock TVM replays at full speed."""
