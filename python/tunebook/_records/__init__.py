"""Reading, querying and writing tuning logs, without TVM."""
